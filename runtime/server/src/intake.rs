//! Reading a request's body. Memory is taken for the bytes that come, never for those claimed.

use std::io::Read;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Version, header};
use coreloom_abi::Priority;
use coreloom_host::config::ByteSize;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http_body_util::BodyExt;
use tokio::time::timeout;

use crate::Settings;
use crate::fault::{Cause, Fault, Result, invalid};
use crate::service::Service;
use crate::ticket::Ticket;

/// A probe has at most the name of a service or a model.
const MAX_PROBE_BYTES: usize = 4 << 10;

/// Marks the requests of a connection beyond the limit.
#[derive(Clone, Copy)]
pub struct Surplus;

/// `priority` is what the request is taken to have until its body says otherwise.
pub async fn read(
    service: &Service,
    request: Request,
    priority: Priority,
) -> Result<(Parts, Vec<u8>, Ticket)> {
    let (head, mut body) = request.into_parts();
    let mut ticket = Ticket::new(&service.budget, priority);
    if let Err(fault) = admit(service, &head, &body) {
        discard(service, Request::from_parts(head, body));
        return Err(fault);
    }
    let Settings {
        client_timeout,
        max_body,
        ..
    } = service.settings;
    let bytes = collect(&mut body, max_body, |len| ticket.hold(len));
    match timeout(client_timeout, bytes)
        .await
        .map_err(|_| too_slow(service))?
    {
        Ok(bytes) => Ok((head, bytes, ticket)),
        Err(fault) => {
            drain(service, &head, body);
            Err(fault)
        }
    }
}

/// A probe passes however full the budget is, and on a connection beyond the limit.
pub async fn read_probe(service: &Service, request: Request) -> Result<(Parts, Vec<u8>, Ticket)> {
    let (head, mut body) = request.into_parts();
    let check = |len| match len > MAX_PROBE_BYTES {
        true => Err(Cause::TooLarge.because(format_args!(
            "a probe may have at most {MAX_PROBE_BYTES} bytes"
        ))),
        false => Ok(()),
    };
    let bytes = collect(&mut body, service.settings.max_body, check);
    let bytes = timeout(service.settings.client_timeout, bytes).await;
    let ticket = Ticket::new(&service.budget, Priority::Medium);
    Ok((head, bytes.map_err(|_| too_slow(service))??, ticket))
}

fn too_slow(service: &Service) -> Fault {
    let patience = service.settings.client_timeout;
    Cause::SlowClient.because(format_args!(
        "the request's body did not arrive within {patience:?} (--client-timeout)"
    ))
}

/// For a request that is refused unread.
pub fn discard(service: &Service, request: Request) {
    let (head, body) = request.into_parts();
    // Such a client sends no body unless we start to read it.
    if !head.headers.contains_key(header::EXPECT) {
        drain(service, &head, body);
    }
}

/// Many HTTP/1 clients read nothing until they have sent everything. If we closed the connection
/// on them, they would see a broken pipe and not our error.
fn drain(service: &Service, head: &Parts, mut body: Body) {
    if head.version < Version::HTTP_2 && !body.is_end_stream() {
        let to_the_end = async move { while let Some(Ok(_)) = body.frame().await {} };
        tokio::spawn(timeout(service.settings.client_timeout, to_the_end));
    }
}

fn admit(service: &Service, head: &Parts, body: &Body) -> Result<()> {
    let settings = &service.settings;
    if head.extensions.get::<Surplus>().is_some() {
        let most = settings.max_connections;
        let message = format!("the server has {most} connections already (--max-connections)");
        return Err(Cause::Overloaded.because(message));
    }
    match body.size_hint().lower() > settings.max_body.0 {
        true => Err(too_large(settings.max_body)),
        false => Ok(()),
    }
}

/// `allow` is asked before the body grows to a length.
async fn collect(
    body: &mut Body,
    limit: ByteSize,
    mut allow: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| invalid(format!("the body is cut short: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        let len = bytes.len() + data.len();
        if len as u64 > limit.0 {
            return Err(too_large(limit));
        }
        allow(len)?;
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

/// Undoes the `encoding` that a header names.
pub fn decompress(encoding: &HeaderValue, body: &[u8], limit: ByteSize) -> Result<Vec<u8>> {
    let decoder: Box<dyn Read> = match &encoding.as_bytes().to_ascii_lowercase()[..] {
        b"identity" => Box::new(body),
        b"gzip" => Box::new(MultiGzDecoder::new(body)),
        b"deflate" => Box::new(ZlibDecoder::new(body)),
        _ => {
            return Err(invalid(format!(
                "the encoding {encoding:?} is not gzip or deflate"
            )));
        }
    };
    let mut plain = Vec::new();
    let len = decoder.take(limit.0 + 1).read_to_end(&mut plain);
    match len.map_err(|error| invalid(format!("the body is not {encoding:?}: {error}")))? {
        len if len as u64 > limit.0 => Err(too_large(limit)),
        _ => Ok(plain),
    }
}

pub fn too_large(limit: ByteSize) -> Fault {
    let message = format!("the request is larger than the limit of {limit} (--max-body)");
    Cause::TooLarge.because(message)
}
