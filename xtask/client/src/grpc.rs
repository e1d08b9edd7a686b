//! Unary gRPC calls on one connection, and messages put together from their fields.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use prost::encoding::encode_varint;
use tokio::net::TcpStream;
use tokio::runtime::{self, Runtime};

use crate::Input;

/// As large as gRPC's own clients soon make theirs.
const WINDOW_BYTES: u32 = 4 << 20;

/// The connection moves only during a call.
pub struct Grpc {
    runtime: Runtime,
    sender: SendRequest<Bytes>,
}

#[derive(Debug)]
pub struct Answer {
    pub code: u8,
    pub error: String,
    /// The framed message, as it arrived.
    pub pieces: Vec<Bytes>,
}

/// A field that holds a string, bytes or a message.
pub fn field(number: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = Vec::new();
    encode_varint(number << 3 | 2, &mut field);
    encode_varint(bytes.as_ref().len() as u64, &mut field);
    field.extend(bytes.as_ref());
    field
}

/// A field that holds an integer.
pub fn integer(number: u64, value: i64) -> Vec<u8> {
    let mut field = Vec::new();
    encode_varint(number << 3, &mut field);
    encode_varint(value as u64, &mut field);
    field
}

/// The fields of an input or output, but for its elements.
pub fn description(input: &Input) -> Vec<u8> {
    let mut shape = Vec::new();
    (input.shape.iter()).for_each(|&size| encode_varint(size as u64, &mut shape));
    let datatype = field(2, &input.datatype);
    [field(1, &input.name), datatype, field(3, shape)].concat()
}

/// A `ModelInferRequest` with raw inputs and these integer parameters.
pub fn inference(model: &str, inputs: &[Input], parameters: &[(&str, u64)]) -> Vec<u8> {
    let mut message = field(1, model);
    for &(name, value) in parameters {
        let entry = [field(1, name), field(2, integer(2, value as i64))];
        message.extend(field(4, entry.concat()));
    }
    for input in inputs {
        message.extend([field(5, description(input)), field(7, &input.bytes)].concat());
    }
    message
}

/// A message with its length before it.
pub fn frame(message: &[u8]) -> Bytes {
    let length = (message.len() as u32).to_be_bytes();
    [&[0], &length[..], message].concat().into()
}

impl Grpc {
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let sender = runtime.block_on(async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let (sender, connection) = Builder::new()
                .initial_window_size(WINDOW_BYTES)
                .initial_connection_window_size(WINDOW_BYTES)
                .max_frame_size(WINDOW_BYTES)
                .handshake(stream)
                .await?;
            tokio::spawn(connection);
            anyhow::Ok(sender)
        })?;
        Ok(Self { runtime, sender })
    }

    pub fn call(&self, method: &str, frame: Bytes) -> Result<Answer> {
        self.runtime.block_on(self.exchange(method, frame))
    }

    /// Cancels the call once `give_up` says so. The server learns of that by the next call.
    pub fn call_or_cancel(
        &self,
        method: &str,
        frame: Bytes,
        mut give_up: impl FnMut() -> bool,
    ) -> Result<Option<Answer>> {
        let watch = async {
            while !give_up() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        self.runtime.block_on(async {
            tokio::select! {
                answer = self.exchange(method, frame) => answer.map(Some),
                () = watch => Ok(None),
            }
        })
    }

    async fn exchange(&self, method: &str, frame: Bytes) -> Result<Answer> {
        let uri = format!("http://x/inference.GRPCInferenceService/{method}");
        let head = http::Request::post(uri).header("content-type", "application/grpc");
        let head = head.header("te", "trailers").body(())?;
        let mut sender = self.sender.clone().ready().await?;
        let (response, mut stream) = sender.send_request(head, false)?;
        stream.send_data(frame, true)?;

        let (head, mut body) = response.await?.into_parts();
        let (mut ending, mut pieces) = (head.headers, Vec::new());
        if !ending.contains_key("grpc-status") {
            while let Some(piece) = body.data().await.transpose()? {
                body.flow_control().release_capacity(piece.len())?;
                pieces.push(piece);
            }
            ending = body.trailers().await?.unwrap_or_default();
        }
        let code = ending.get("grpc-status").context("there is no status")?;
        let error = ending.get("grpc-message").map(|text| text.as_bytes());
        let error = percent_encoding::percent_decode(error.unwrap_or_default());
        Ok(Answer {
            code: code.to_str()?.parse()?,
            error: error.decode_utf8()?.into_owned(),
            pieces,
        })
    }
}

impl Answer {
    pub fn message(&self) -> Vec<u8> {
        self.pieces.concat().get(5..).unwrap_or_default().to_vec()
    }
}
