//! Why a request failed, in the form that vLLM's clients expect.

use axum::http::StatusCode;
use ingot_runtime::engine::SubmitError;
use ingot_runtime::request::InvalidRequest;
use serde_json::{Value, json};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The request's field that is at fault.
    pub param: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The body is not JSON of the right shape.
    Malformed,
    Invalid,
    NotFound,
    Timeout,
    TooLarge,
    Internal,
    Unavailable,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), param: None }
    }

    pub fn invalid(param: &str, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message).about(param)
    }

    pub(crate) fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub fn status(&self) -> StatusCode {
        self.kind.on_the_wire().0
    }

    pub fn to_json(&self) -> Value {
        let (status, name) = self.kind.on_the_wire();
        json!({"error": {"message": self.message, "type": name, "param": self.param, "code": status.as_u16()}})
    }
}

impl ErrorKind {
    fn on_the_wire(self) -> (StatusCode, &'static str) {
        match self {
            Self::Malformed => (StatusCode::BAD_REQUEST, "Bad Request"),
            Self::Invalid => (StatusCode::BAD_REQUEST, "BadRequestError"),
            Self::NotFound => (StatusCode::NOT_FOUND, "NotFoundError"),
            Self::Timeout => (StatusCode::REQUEST_TIMEOUT, "Request Timeout"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "Payload Too Large"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "Service Unavailable"),
        }
    }
}

impl From<SubmitError> for Error {
    fn from(error: SubmitError) -> Self {
        let message = error.to_string();
        match error {
            SubmitError::Invalid(InvalidRequest::UnknownToken { field, .. }) => Self::invalid(field, message),
            SubmitError::Invalid(_) => Self::new(ErrorKind::Invalid, message),
            SubmitError::QueueFull => Self::new(ErrorKind::Unavailable, message),
            SubmitError::Stopped(_) => Self::new(ErrorKind::Internal, message),
        }
    }
}

/// Refuses the request unless the condition holds. The message goes on from the field's name.
macro_rules! require {
    ($condition:expr, $param:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            let message = format!("{} {}", $param, format_args!($($message)+));
            return Err($crate::error::Error::invalid($param, message));
        }
    };
}
pub(crate) use require;
