//! `/ui`: the page's files, which are built into the binary. They hold no data, so they need no token.

use std::path::Path as FilePath;

use axum::{
    extract::Path,
    http::header,
    response::{IntoResponse, Redirect, Response},
};
use include_dir::{Dir, include_dir};

use crate::{api::Error, text::clipped};

static FILES: Dir<'static> = include_dir!("$CARGO_MANIFEST_DIR/ui/page");

/// The page runs only its own files, talks only to this server, and cannot turn a string into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub async fn index() -> Result<Response, Error> {
    reply_with("index.html")
}

/// The page's addresses are relative, so that it works under any prefix. They fit only `/ui`.
pub async fn redirect_to_index() -> Redirect {
    Redirect::temporary("../ui")
}

pub async fn file(Path(name): Path<String>) -> Result<Response, Error> {
    reply_with(&name)
}

fn reply_with(name: &str) -> Result<Response, Error> {
    let missing = || Error::not_found(format!("the page has no file {:?}; open /ui", clipped(name, 128)));
    let headers = [
        (header::CONTENT_TYPE, content_type(name).ok_or_else(missing)?),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        // An upgrade must not leave a browser with files of two versions.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    Ok((headers, FILES.get_file(name).ok_or_else(missing)?.contents()).into_response())
}

fn content_type(name: &str) -> Option<&'static str> {
    match FilePath::new(name).extension()?.to_str()? {
        "html" => Some("text/html; charset=utf-8"),
        "js" => Some("text/javascript; charset=utf-8"),
        "css" => Some("text/css; charset=utf-8"),
        "svg" => Some("image/svg+xml"),
        _ => None,
    }
}
