//! The protocol over gRPC. Every call is one framed message each way, and a status.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::Response;
use bytes::Bytes;
use coreloom_abi::Priority;
use coreloom_host::config::ByteSize;
use prost::Message;

use crate::catalog::Order;
use crate::fault::{Cause, Fault, Result, invalid};
use crate::service::Service;
use crate::ticket::Ticket;
use crate::wire::grpc::messages::{
    ConfigResponse, Control, Flag, Health, Index, IndexQuery, ModelQuery,
};
use crate::{intake, pieces, wire};

const PREFIX: &str = "/inference.GRPCInferenceService/";
/// gRPC's own health check, which is all that many load balancers can ask.
const HEALTH: &str = "/grpc.health.v1.Health/Check";
const PROBES: [&str; 4] = [HEALTH, "ServerLive", "ServerReady", "ModelReady"];
/// A message comes after a byte that says whether it is compressed, and four with its length.
const FRAME_HEAD: usize = 5;
const PLAIN: u8 = 0;
const COMPRESSED: u8 = 1;

/// The pieces of a message.
type Reply = Vec<Bytes>;

pub fn is_call(path: &str) -> bool {
    path.starts_with(PREFIX) || path == HEALTH
}

pub async fn respond(service: &Service, request: Request) -> Response {
    let answer = call(service, request).await;
    answer.unwrap_or_else(Fault::into_grpc_response)
}

fn method(path: &str) -> &str {
    path.strip_prefix(PREFIX).unwrap_or(path)
}

async fn call(service: &Service, request: Request) -> Result<Response> {
    let (head, body, ticket) = match method(request.uri().path()) {
        // A stream's body never ends, so it cannot be refused after reading.
        name if name.ends_with("StreamInfer") => {
            return Err(Cause::Unsupported.because("streams are not supported; use ModelInfer"));
        }
        name if PROBES.contains(&name) => intake::read_probe(service, request).await?,
        _ => intake::read(service, request, Priority::Medium).await?,
    };
    let limit = service.settings.max_body;
    check_frame(&body, limit)?;
    let (flag, message) = (body[0], Bytes::from(body).slice(FRAME_HEAD..));
    let message = match (flag, head.headers.get("grpc-encoding").cloned()) {
        (PLAIN, _) => message,
        (COMPRESSED, Some(encoding)) => {
            let decompress = move || intake::decompress(&encoding, &message, limit);
            service.backlog.run(&ticket, decompress).await?.into()
        }
        (COMPRESSED, None) => return Err(invalid("a compressed message needs a grpc-encoding")),
        _ => return Err(invalid(format!("the message's compressed flag is {flag}"))),
    };
    frame(answer(service, method(head.uri.path()), message, ticket).await?)
}

/// Not left to tonic, which would copy every output.
fn frame(reply: Reply) -> Result<Response> {
    let len = u32::try_from(reply.iter().map(Bytes::len).sum::<usize>());
    let len = len.map_err(|_| Cause::TooLarge.because("the answer is beyond gRPC's 4 GiB"))?;
    let mut rest = reply.into_iter();
    let first = [
        &[PLAIN],
        &len.to_be_bytes()[..],
        &rest.next().unwrap_or_default(),
    ]
    .concat();
    let trailers = HeaderMap::from_iter([(
        header::HeaderName::from_static("grpc-status"),
        HeaderValue::from_static("0"),
    )]);
    let pieces = std::iter::once(first.into()).chain(rest);
    let mut response = Response::new(pieces::body(pieces, Some(trailers)));
    let grpc = HeaderValue::from_static("application/grpc");
    response.headers_mut().insert(header::CONTENT_TYPE, grpc);
    Ok(response)
}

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

async fn answer(service: &Service, method: &str, message: Bytes, ticket: Ticket) -> Result<Reply> {
    let about_model = || {
        let ModelQuery { name, version } = small(&message)?;
        service.model_metadata(&name, &version)
    };
    Ok(match method {
        "ModelInfer" => return infer(service, message, ticket).await,
        "ServerLive" => whole(Flag { value: true }),
        "ServerReady" => {
            let value = service.is_ready();
            whole(Flag { value })
        }
        HEALTH => whole(Health::new(service.is_ready())),
        "ModelReady" => {
            let ModelQuery { name, version } = small(&message)?;
            let value = service.catalog.served(&name, &version).is_ok();
            whole(Flag { value })
        }
        "ServerMetadata" => whole(service.metadata()),
        "ModelMetadata" => whole(about_model()?),
        "ModelConfig" => {
            let config = Some(about_model()?.into());
            whole(ConfigResponse { config })
        }
        "RepositoryIndex" => {
            let models = service.index(small::<IndexQuery>(&message)?.ready);
            whole(Index { models })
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

fn whole(message: impl Message) -> Reply {
    vec![message.encode_to_vec().into()]
}

async fn infer(service: &Service, message: Bytes, mut ticket: Ticket) -> Result<Reply> {
    let limit = service.settings.max_body.0 as usize;
    let (address, inference) = if wire::is_brief(0, message.len()) {
        wire::grpc::decode(message, limit)?
    } else {
        let (model, preview) = wire::grpc::preview(message.clone())?;
        ticket.follow(&preview, &service.catalog.served(&model, "")?);
        // It may have grown by being decompressed.
        ticket.hold(message.len())?;
        let decode = move || wire::grpc::decode(message, limit);
        service.backlog.run(&ticket, decode).await?
    };
    let served = service.catalog.served(&address.model, &address.version)?;
    let outputs = service.infer(&served, inference, &mut ticket).await?;
    Ok(address.reply(&outputs))
}

async fn control(service: &Service, message: &Bytes, order: fn(String) -> Order) -> Result<Reply> {
    let Control { model, parameters } = small(message)?;
    let parameters = parameters.into_keys().collect();
    service.control(order(model), parameters).await?;
    Ok(whole(()))
}
