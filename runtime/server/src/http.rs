//! The protocol over HTTP: its paths, headers and small JSON bodies.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use coreloom_abi::Priority;
use percent_encoding::percent_decode_str;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::catalog::{self, Order, Served};
use crate::fault::{Cause, Fault, Result, invalid};
use crate::service::Service;
use crate::wire::grpc::messages::ModelConfig;
use crate::wire::{self, json::Reply};
use crate::{intake, metrics, pieces};

const MODELS: &str = "/v2/models/";
const REPOSITORY: &str = "/v2/repository/models/";
const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");

type Shared = State<Arc<Service>>;

/// All but [`infer`].
pub fn routes() -> Router<Arc<Service>> {
    // A model's name may have slashes, and clients do not escape them.
    let below = |prefix| format!("{prefix}{{*rest}}");
    Router::new()
        .route("/v2", get(metadata))
        .route("/v2/", get(metadata))
        .route(
            "/v2/health/live",
            get(async || reply(json!({"live": true}))),
        )
        .route("/v2/health/ready", get(ready))
        .route(&below(MODELS), get(about_model))
        .route("/v2/repository/index", post(index))
        .route(&below(REPOSITORY), post(control))
        .route("/metrics", get(metrics))
        .fallback(unknown)
        .method_not_allowed_fallback(wrong_method)
}

fn reply(value: impl Serialize) -> Response {
    let body = serde_json::to_vec(&value).expect("its keys are strings");
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

fn readiness(is_ready: bool, value: serde_json::Value) -> Response {
    match is_ready {
        true => reply(value),
        false => (StatusCode::SERVICE_UNAVAILABLE, reply(value)).into_response(),
    }
}

async fn metadata(State(service): Shared) -> Response {
    reply(service.metadata())
}

async fn ready(State(service): Shared) -> Response {
    let is_ready = service.is_ready();
    readiness(is_ready, json!({"ready": is_ready}))
}

async fn metrics(State(service): Shared) -> Response {
    let page = metrics::render(&service.catalog, &service.counters, &service.budget);
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], page).into_response()
}

async fn unknown(State(service): Shared, request: Request) -> Fault {
    let fault = no_endpoint(request.uri());
    intake::discard(&service, request);
    fault
}

async fn wrong_method(service: Shared, request: Request) -> Response {
    let (method, path) = (request.method(), request.uri().path());
    let fault = invalid(format!("{path} does not take {method}"));
    intake::discard(&service, request);
    (StatusCode::METHOD_NOT_ALLOWED, fault).into_response()
}

fn no_endpoint(uri: &Uri) -> Fault {
    Cause::NotFound.because(format!("there is no endpoint {}", uri.path()))
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The name and the version in `NAME` or `NAME/versions/VERSION`.
fn model_in(service: &Service, path: &str) -> (String, String) {
    let whole = unescape(path);
    match path.rsplit_once("/versions/") {
        Some((name, version)) if !service.catalog.has(&whole) => {
            (unescape(name), unescape(version))
        }
        _ => (whole, String::new()),
    }
}

async fn about_model(State(service): Shared, uri: Uri) -> Result<Response> {
    let path = &uri.path()[MODELS.len()..];
    let is_known = |path| service.catalog.has(&model_in(&service, path).0);
    let (path, topic) = match path.rsplit_once('/') {
        Some((model, topic @ ("ready" | "config" | "stats" | "infer")))
            if is_known(model) || !service.catalog.has(&unescape(path)) =>
        {
            (model, topic)
        }
        _ => (path, ""),
    };
    let (name, version) = model_in(&service, path);
    let metadata = || service.model_metadata(&name, &version);
    Ok(match topic {
        "ready" => {
            let state = service.catalog.state(&name, &version)?;
            let is_ready = matches!(state, catalog::State::Ready(_));
            readiness(is_ready, json!({"name": name, "ready": is_ready}))
        }
        "config" => reply(ModelConfig::from(metadata()?)),
        "stats" => return Err(Cause::Unsupported.because("the statistics are at /metrics")),
        "infer" => return Err(invalid("an inference is a POST")),
        _ => reply(metadata()?),
    })
}

pub fn is_about_a_model(path: &str) -> bool {
    path.starts_with(MODELS)
}

/// The model that an inference is for.
fn target(service: &Service, uri: &Uri) -> Result<Served> {
    let path = uri.path()[MODELS.len()..].strip_suffix("/infer");
    let (name, version) = model_in(service, path.ok_or_else(|| no_endpoint(uri))?);
    service.catalog.served(&name, &version)
}

pub async fn infer(service: &Service, request: Request) -> Result<Response> {
    let served = target(service, request.uri());
    let priority = served.as_ref().map_or(Priority::Low, |it| it.priority);
    let (head, body, mut ticket) = intake::read(service, request, priority).await?;
    let served = served?;

    let (json_length, limit) = (json_length(&head)?, service.settings.max_body);
    let encoding = head.headers.get(header::CONTENT_ENCODING).cloned();
    let text = &body[..json_length.unwrap_or(usize::MAX).min(body.len())];
    let is_brief = encoding.is_none() && wire::is_brief(text.len(), body.len());
    if !is_brief && let Some(preview) = wire::json::preview(text) {
        ticket.follow(&preview, &served);
    }
    let model = served.model.clone();
    let decode = move || {
        let body = match encoding {
            Some(encoding) => intake::decompress(&encoding, &body, limit)?,
            None => body,
        };
        match json_length {
            Some(0) => wire::json::decode_raw(&body, &model.properties()?.inputs),
            _ => wire::json::decode(&body, json_length, limit.0 as usize),
        }
    };
    let (inference, form) = match is_brief {
        true => decode()?,
        false => service.backlog.run(&ticket, decode).await?,
    };

    let outputs = service.infer(&served, inference, &mut ticket).await?;
    if wire::is_brief(form.text_bytes(&outputs), 0) {
        return Ok(form.encode(served.model.name(), &outputs)?.into_response());
    }
    ticket.hold_tensors(outputs.iter().map(|(_, tensor)| tensor))?;
    let encode = move || form.encode(served.model.name(), &outputs);
    Ok(service.backlog.run(&ticket, encode).await?.into_response())
}

fn json_length(head: &Parts) -> Result<Option<usize>> {
    let parse = |value: &HeaderValue| {
        let length = value.to_str().ok().and_then(|text| text.parse().ok());
        length.ok_or_else(|| invalid(format!("Inference-Header-Content-Length is {value:?}")))
    };
    head.headers.get(JSON_LENGTH).map(parse).transpose()
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        if self.binary.is_empty() {
            return ([(header::CONTENT_TYPE, "application/json")], self.json).into_response();
        }
        let bytes = HeaderValue::from_static("application/octet-stream");
        let headers = [
            (header::CONTENT_TYPE, bytes),
            (JSON_LENGTH, self.json.len().into()),
        ];
        let pieces = std::iter::once(self.json.into()).chain(self.binary);
        (headers, pieces::body(pieces, None)).into_response()
    }
}

/// The JSON of a request that has no tensors, and may be empty.
async fn small_body<T: DeserializeOwned + Default>(
    service: &Service,
    request: Request,
) -> Result<(Parts, T)> {
    let (head, body, _) = intake::read(service, request, Priority::Medium).await?;
    wire::check_description(body.len())?;
    match body.trim_ascii() {
        [] => Ok((head, T::default())),
        text => Ok((head, wire::json::parse(text)?)),
    }
}

async fn index(State(service): Shared, request: Request) -> Result<Response> {
    #[derive(Default, Deserialize)]
    struct Query {
        ready: Option<bool>,
    }
    let (_, Query { ready }) = small_body(&service, request).await?;
    Ok(reply(service.index(ready == Some(true))))
}

async fn control(State(service): Shared, request: Request) -> Result<Response> {
    #[derive(Default, Deserialize)]
    struct Query {
        parameters: Option<BTreeMap<String, IgnoredAny>>,
    }
    let (head, Query { parameters }) = small_body(&service, request).await?;
    // Any page that a user of this machine opens could otherwise post to loopback.
    if head.headers.contains_key(header::ORIGIN) {
        return Err(Cause::Forbidden.because("a web page may not load or unload models"));
    }
    let (order, name) = match head.uri.path()[REPOSITORY.len()..].rsplit_once('/') {
        Some((name, "load")) => (Order::Load(unescape(name)), name),
        Some((name, "unload")) => (Order::Unload(unescape(name)), name),
        _ => return Err(no_endpoint(&head.uri)),
    };
    let parameters = parameters.unwrap_or_default().into_keys().collect();
    service.control(order, parameters).await?;
    Ok(reply(json!({"name": unescape(name)})))
}
