//! The protocol over gRPC. tonic does the framing and the trailers; the methods get and give messages.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::response::Response;
use axum::routing::post;
use bytes::{Buf, Bytes};
use coreloom_host::config::ByteSize;
use prost::Message;
use tonic::Status;
use tonic::codec::{self, DecodeBuf, EncodeBuf};
use tonic::server::{Grpc, UnaryService};

use crate::catalog::Order;
use crate::fault::{Cause, Fault, Result, invalid};
use crate::intake::{self, Ticket};
use crate::service::{Service, aside};
use crate::wire;
use crate::wire::grpc::messages::{
    ConfigResponse, Control, Flag, Health, Index, IndexQuery, ModelQuery,
};

const PREFIX: &str = "/inference.GRPCInferenceService/";
/// gRPC's own health check, which is all that many load balancers can ask.
const HEALTH: &str = "/grpc.health.v1.Health/Check";
/// A message comes after a byte that says whether it is compressed, and four with its length.
const FRAME_HEAD: usize = 5;
const COMPRESSED: u8 = 1;

pub fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route(&format!("{PREFIX}{{method}}"), post(respond))
        .route(HEALTH, post(respond))
}

async fn respond(State(service): State<Arc<Service>>, request: Request) -> Response {
    let response = call(service.clone(), request).await;
    response.unwrap_or_else(|fault| status(&service, fault).into_http())
}

fn status(service: &Service, fault: Fault) -> Status {
    service.counters.count(fault.cause);
    fault.into()
}

async fn call(service: Arc<Service>, request: Request) -> Result<Response> {
    // A stream's body never ends, so it cannot be refused after reading.
    if request.uri().path().ends_with("StreamInfer") {
        return Err(Cause::Unsupported.because("streams are not supported; use ModelInfer"));
    }
    let (mut head, mut body, ticket) = intake::read(&service, request).await?;
    let limit = service.settings.max_body;
    check_frame(&body, limit)?;
    // Not left to tonic, which would do it on this thread.
    let encoding = head.headers.remove("grpc-encoding");
    if let Some(encoding) = encoding.filter(|_| body[0] == COMPRESSED) {
        body = aside(false, move || decompress(&encoding, &body, limit)).await?;
    }
    let mut grpc = Grpc::new(Codec).max_decoding_message_size(limit.0 as usize);
    let method = head.uri.path().trim_start_matches(PREFIX).to_owned();
    let method = Method(Some((service, method, ticket)));
    let request = Request::from_parts(head, Body::from(body));
    Ok(grpc.unary(method, request).await.map(Body::new))
}

/// tonic would reserve as much as a frame claims.
fn check_frame(body: &[u8], limit: ByteSize) -> Result<()> {
    let Some((&[_, claimed @ ..], message)) = body.split_first_chunk::<FRAME_HEAD>() else {
        return Err(invalid("the request has no message"));
    };
    let claimed = u32::from_be_bytes(claimed);
    match message.len() {
        _ if u64::from(claimed) > limit.0 => Err(intake::too_large(limit)),
        len if len == claimed as usize => Ok(()),
        len => Err(invalid(format_args!(
            "the message is said to have {claimed} bytes, but {len} were sent"
        ))),
    }
}

/// The same frame, not compressed.
fn decompress(encoding: &HeaderValue, frame: &[u8], limit: ByteSize) -> Result<Vec<u8>> {
    let limit = limit.min(ByteSize(u32::MAX.into()));
    let message = intake::decompress(encoding, &frame[FRAME_HEAD..], limit)?;
    Ok([&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat())
}

async fn answer(service: &Service, method: &str, message: Bytes, ticket: Ticket) -> Result<Reply> {
    let about_model = || {
        let ModelQuery { name, version } = small(&message)?;
        service.model_metadata(&name, &version)
    };
    Ok(match method {
        "ModelInfer" => return infer(service, message, ticket).await,
        "ServerLive" => Box::new(Flag { value: true }),
        "ServerReady" => {
            let value = service.is_ready();
            Box::new(Flag { value })
        }
        HEALTH => Box::new(Health::new(service.is_ready())),
        "ModelReady" => {
            let ModelQuery { name, version } = small(&message)?;
            let value = service.catalog.served(&name, &version).is_ok();
            Box::new(Flag { value })
        }
        "ServerMetadata" => Box::new(service.metadata()),
        "ModelMetadata" => Box::new(about_model()?),
        "ModelConfig" => {
            let config = Some(about_model()?.into());
            Box::new(ConfigResponse { config })
        }
        "RepositoryIndex" => {
            let models = service.index(small::<IndexQuery>(&message)?.ready);
            Box::new(Index { models })
        }
        "RepositoryModelLoad" => return control(service, &message, Order::Load).await,
        "RepositoryModelUnload" => return control(service, &message, Order::Unload).await,
        _ => return Err(Cause::Unsupported.because(format!("{method} is not supported"))),
    })
}

fn small<M: Message + Default>(message: &Bytes) -> Result<M> {
    wire::check_description(message.len())?;
    wire::grpc::parse(message.clone())
}

async fn infer(service: &Service, message: Bytes, ticket: Ticket) -> Result<Reply> {
    let limit = service.settings.max_body.0 as usize;
    let is_brief = wire::is_brief(0, message.len());
    let (address, inference) = aside(is_brief, move || wire::grpc::decode(message, limit)).await?;
    let served = service.catalog.served(&address.model, &address.version)?;
    let outputs = service.infer(&served, inference, ticket).await?;
    Ok(Box::new(address.reply(&outputs)))
}

async fn control(service: &Service, message: &Bytes, order: fn(String) -> Order) -> Result<Reply> {
    let Control { model, parameters } = small(message)?;
    let parameters = parameters.into_keys().collect();
    service.control(order(model), parameters).await?;
    Ok(Box::new(()))
}

/// One call of a method, by name.
struct Method(Option<(Arc<Service>, String, Ticket)>);

impl UnaryService<Bytes> for Method {
    type Response = Reply;
    type Future =
        std::pin::Pin<Box<dyn Future<Output = Result<tonic::Response<Reply>, Status>> + Send>>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        let (service, method, ticket) = self.0.take().expect("a unary method is called once");
        Box::pin(async move {
            let reply = answer(&service, &method, request.into_inner(), ticket).await;
            let reply = reply.map_err(|fault| status(&service, fault))?;
            Ok(tonic::Response::new(reply))
        })
    }
}

type Reply = Box<dyn AnyMessage>;

trait AnyMessage: Send {
    fn write(&self, buffer: &mut EncodeBuf<'_>);
}

impl<M: Message> AnyMessage for M {
    fn write(&self, buffer: &mut EncodeBuf<'_>) {
        buffer.reserve(self.encoded_len());
        self.encode(buffer).expect("the buffer grows");
    }
}

/// Leaves requests as bytes, so that their size is checked before they are parsed.
struct Codec;

impl codec::Codec for Codec {
    type Encode = Reply;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl codec::Encoder for Codec {
    type Item = Reply;
    type Error = Status;

    fn encode(&mut self, reply: Reply, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        reply.write(buffer);
        Ok(())
    }
}

impl codec::Decoder for Codec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
