//! Reading a request's body. Memory is taken for the bytes that come, never for those claimed.

use std::io::Read;
use std::time::Instant;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Version, header};
use coreloom_host::config::ByteSize;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http_body_util::BodyExt;
use tokio::time::timeout;

use crate::budget::Charge;
use crate::fault::{Cause, Fault, Result, invalid};
use crate::service::Service;

/// What a request costs besides its body, so that the budget also bounds the number of small ones.
pub const OVERHEAD_BYTES: usize = 8 << 10;

/// Marks the requests of a connection beyond the limit.
#[derive(Clone, Copy)]
pub struct Surplus;

/// A request's right to be with the server.
pub struct Ticket {
    pub arrived: Instant,
    pub charge: Charge,
}

pub async fn read(service: &Service, request: Request) -> Result<(Parts, Vec<u8>, Ticket)> {
    let (head, mut body) = request.into_parts();
    let (arrived, mut charge) = (Instant::now(), service.budget.charge(0));
    if let Err(fault) = admit(service, &head, &body) {
        discard(service, Request::from_parts(head, body));
        return Err(fault);
    }
    let patience = service.settings.client_timeout;
    match timeout(patience, collect(service, &mut body, &mut charge)).await {
        Ok(Ok(bytes)) => Ok((head, bytes, Ticket { arrived, charge })),
        Ok(Err(fault)) => {
            drain(service, &head, body);
            Err(fault)
        }
        Err(_) => Err(Cause::SlowClient.because(format_args!(
            "the request's body did not arrive within {patience:?} (--client-timeout)"
        ))),
    }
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

async fn collect(service: &Service, body: &mut Body, charge: &mut Charge) -> Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), service.settings.max_body);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| invalid(format!("the body is cut short: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        let len = bytes.len() + data.len();
        if len as u64 > limit.0 {
            return Err(too_large(limit));
        }
        charge.resize(len + OVERHEAD_BYTES)?;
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
