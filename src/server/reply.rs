//! Replies: JSON with Nomad's headers, or a status with a line of text.

use axum::{
    body::Body,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::json;
use unmoor_state::model::Index;

use crate::{
    api::{Error, ErrorKind},
    text::printable,
    wire::protocol::{INDEX_HEADER, NEXT_HEADER},
};

pub type ApiResult = Result<Reply, Error>;

pub struct Reply {
    pub status: StatusCode,
    pub content_type: &'static str,
    pub next_token: Option<String>,
    pub body: Body,
    pub index: Index,
}

/// Marks a response that ends by itself, even if its length is not known.
#[derive(Clone)]
pub struct Finite;

pub fn json(body: impl Serialize, index: Index) -> ApiResult {
    let body =
        serde_json::to_vec(&body).map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
    Ok(raw("application/json", body, index))
}

/// The reply to a write that has nothing else to report.
pub fn written_at(index: Index) -> ApiResult {
    json(json!({ "Index": index }), index)
}

pub fn raw(content_type: &'static str, body: impl Into<Body>, index: Index) -> Reply {
    Reply { status: StatusCode::OK, content_type, next_token: None, body: body.into(), index }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        let fixed = [
            ("content-type", self.content_type),
            ("x-nomad-lastcontact", "0"),
            ("x-nomad-knownleader", "true"),
        ];
        let mut response = (self.status, fixed, self.body).into_response();
        response.extensions_mut().insert(Finite);
        response.headers_mut().insert(INDEX_HEADER, self.index.into());
        if let Some(token) = self.next_token.and_then(|token| HeaderValue::from_bytes(token.as_bytes()).ok())
        {
            response.headers_mut().insert(NEXT_HEADER, token);
        }
        response
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.kind() {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Denied => StatusCode::FORBIDDEN,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], printable(self.operator_text()))
            .into_response()
    }
}
