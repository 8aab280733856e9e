//! What each path answers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::HttpOptions;
use super::upload::Upload;
use crate::api::tokenize;
use crate::error::{Error, ErrorKind, Result};
use crate::{Reply, Route, SamplingParams, Service};

type Shared = State<Arc<Service>>;

pub fn router(service: Arc<Service>, options: &HttpOptions) -> Router {
    let keep_alive =
        Some(Duration::from_secs(options.sse_keep_alive_interval)).filter(|every| !every.is_zero());
    let generating = |route| post(move |service, body| generate(service, body, route, keep_alive));
    let started = jiff::Timestamp::now().as_second();

    let mut guarded = Router::new()
        .route("/v1/completions", generating(Route::Completions))
        .route("/v1/chat/completions", generating(Route::Chat))
        .route("/v1/models", get(async move |State(service): Shared| Json(models(&service, started))))
        .route("/tokenize", json_route(tokenize::tokenize))
        .route("/detokenize", json_route(tokenize::detokenize))
        .route("/health_generate", get(health_generate))
        .route(
            "/load",
            get(async |State(service): Shared| Json(json!({"server_load": service.metrics.unfinished()}))),
        )
        .route("/traffic", get(traffic))
        .fallback(async || Error::new(ErrorKind::NotFound, "Not Found"));
    if options.enable_tokenizer_info_endpoint {
        guarded = guarded
            .route("/tokenizer_info", get(async |State(service): Shared| Json(tokenize::info(&service))));
    }
    if !options.api_key.is_empty() {
        let keys = options.api_key.iter().map(|key| blake3::hash(key.as_bytes())).collect();
        guarded = guarded.layer(middleware::from_fn_with_state(keys, check_key));
    }
    guarded
        .route("/health", get(health))
        .route("/ping", get(health).post(health))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/metrics", get(metrics))
        .with_state(service)
}

fn json_route<T: Serialize + 'static>(
    answer: fn(&Service, &[u8]) -> Result<T>,
) -> MethodRouter<Arc<Service>> {
    post(async move |State(service): Shared, upload: Upload| {
        off_thread(move || Ok(Json(answer(&service, upload.bytes())?).into_response())).await
    })
}

/// Hashes compare in constant time, whatever the keys' lengths.
async fn check_key(State(keys): State<Arc<[blake3::Hash]>>, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
    match credentials {
        Some((scheme, key))
            if scheme.eq_ignore_ascii_case("bearer") && keys.contains(&blake3::hash(key.as_bytes())) =>
        {
            next.run(request).await
        }
        _ => (StatusCode::UNAUTHORIZED, Json(json!({"error": "Unauthorized"}))).into_response(),
    }
}

async fn generate(
    State(service): Shared,
    upload: Upload,
    route: Route,
    keep_alive: Option<Duration>,
) -> Result<Response> {
    let reply = off_thread(move || service.respond(route, upload.bytes())).await?;
    if reply.is_stream() {
        let headers =
            [(header::CONTENT_TYPE, "text/event-stream; charset=utf-8"), (header::CACHE_CONTROL, "no-cache")];
        return Ok((headers, events(reply, keep_alive)).into_response());
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], reply.into_json().await?).into_response())
}

fn events(reply: Reply, keep_alive: Option<Duration>) -> Body {
    Body::from_stream(futures_util::stream::unfold(Box::new(reply), move |mut reply| async move {
        let event = match keep_alive {
            Some(every) => {
                timeout(every, reply.next_event()).await.unwrap_or_else(|_| Some(b": keep-alive\n\n".into()))
            }
            None => reply.next_event().await,
        };
        Some((Ok::<_, Infallible>(event?), reply))
    }))
}

fn models(service: &Service, started: i64) -> Value {
    let card = |name| {
        json!({
            "id": name, "object": "model", "created": started, "owned_by": "ingot", "root": service.model,
            "parent": null, "max_model_len": service.context(), "permission": [],
        })
    };
    json!({"object": "list", "data": service.options.served_model_name.iter().map(card).collect::<Value>()})
}

async fn health(State(service): Shared) -> StatusCode {
    service.engine.stop_reason().map_or(StatusCode::OK, |_| StatusCode::SERVICE_UNAVAILABLE)
}

async fn health_generate(State(service): Shared) -> StatusCode {
    let params = SamplingParams { max_tokens: Some(1), ..SamplingParams::default() };
    let generated = async { service.generate(vec![0].into(), params)?.finish().await };
    generated.await.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::OK)
}

async fn traffic(State(service): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], service.metrics.traffic())
}

async fn metrics(State(service): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], service.metrics.to_text())
}

/// Keeps work that grows with the request away from the threads that stream tokens.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let failed = |_| Error::new(ErrorKind::Internal, "the request could not be processed");
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status(), Json(self.to_json())).into_response()
    }
}
