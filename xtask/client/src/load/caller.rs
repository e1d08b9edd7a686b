//! A connection that repeats one request.
//!
//! What a client spends is counted against the server, so this one sends prepared bytes, and reads
//! every byte of an answer but looks only for its end.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Result, bail};
use serde::Deserialize;
use xtask_client::{Input, grpc, http};

use crate::http1::Http1;
use crate::http2::Http2;

#[derive(Deserialize)]
pub struct Target {
    is_grpc: bool,
    address: SocketAddr,
    model: String,
    inputs: Vec<Input>,
}

pub trait Protocol: Send {
    fn request(&mut self) -> &[u8];

    /// Takes the next bytes from the server. At the end of a response, says whether it had outputs.
    fn take(&mut self, bytes: &[u8]) -> Result<Option<bool>>;
}

/// Where answers are read to.
pub struct Scratch(Vec<u8>);

impl Scratch {
    pub fn new() -> Self {
        Self(vec![0; 256 << 10])
    }
}

pub struct Caller {
    pub socket: TcpStream,
    protocol: Box<dyn Protocol>,
}

impl Caller {
    pub fn new(target: &Target) -> Result<Self> {
        let mut socket = TcpStream::connect(target.address)?;
        socket.set_nodelay(true)?;
        let (model, inputs) = (&target.model, &target.inputs);
        let protocol: Box<dyn Protocol> = if target.is_grpc {
            let message = grpc::frame(&grpc::inference(model, inputs, &[]));
            Box::new(Http2::greet(&mut socket, message)?)
        } else {
            Box::new(Http1::new(http::inference(model, inputs, &[])))
        };
        Ok(Self { socket, protocol })
    }

    pub fn send(&mut self) -> Result<()> {
        let mut rest = self.protocol.request();
        while !rest.is_empty() {
            match self.socket.write(rest) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::yield_now(),
                written => rest = &rest[written?..],
            }
        }
        Ok(())
    }

    /// Whether the response had outputs. `None` if the socket does not block, and more is to come.
    pub fn receive(&mut self, Scratch(scratch): &mut Scratch) -> Result<Option<bool>> {
        loop {
            let len = match self.socket.read(scratch) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Ok(0) => bail!("the server closed a connection"),
                len => len?,
            };
            if let Some(is_answered) = self.protocol.take(&scratch[..len])? {
                return Ok(Some(is_answered));
            }
        }
    }
}
