//! Which code answers a request.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use tower_service::Service as _;

use crate::service::Service;
use crate::{grpc, http};

#[derive(Clone)]
pub struct Routes {
    service: Arc<Service>,
    router: Router,
}

impl Routes {
    pub fn new(service: &Arc<Service>) -> Self {
        Self {
            service: service.clone(),
            router: http::routes().with_state(service.clone()),
        }
    }

    /// Inferences pass the router by, because each of its layers costs cache misses.
    pub async fn respond(&self, request: Request) -> Response {
        match (request.method(), request.uri().path()) {
            (&Method::POST, path) if grpc::is_call(path) => {
                grpc::respond(&self.service, request).await
            }
            (&Method::POST, path) if http::is_about_a_model(path) => {
                http::infer(&self.service, request).await.into_response()
            }
            _ => self.router.clone().call(request).await.into_response(),
        }
    }
}
