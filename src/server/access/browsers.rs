//! Keeps web pages out. A page can send requests to loopback directly, with a foreign `Origin`, or by
//! DNS rebinding, with a foreign `Host`.

use std::{borrow::Cow, net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderName, header, uri::Authority},
    middleware::Next,
    response::Response,
};

use crate::{
    api::{Error, ErrorKind},
    server::Endpoint,
    text::clipped,
};

pub(in crate::server) async fn refuse_browsers(
    State(endpoint): State<Arc<Endpoint>>,
    request: Request,
    next: Next,
) -> Result<Response, Error> {
    check_host(&endpoint, request.headers())?;
    check_origin(request.headers())?;
    Ok(next.run(request).await)
}

/// A header that is not UTF-8 must not pass for a missing one.
fn lossy_header(headers: &HeaderMap, name: HeaderName) -> Option<Cow<'_, str>> {
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()))
}

fn check_host(endpoint: &Endpoint, headers: &HeaderMap) -> Result<(), Error> {
    // With access control on, a page that reaches the server still has no token.
    if endpoint.is_acl_enabled() {
        return Ok(());
    }
    let Some(host) = lossy_header(headers, header::HOST) else { return Ok(()) };
    if is_own_host(endpoint, &host) {
        return Ok(());
    }
    let host = clipped(&host, 256);
    let message =
        format!("Host {host:?} is not this server; use its address, or add the name to [http] allowed_hosts");
    Err(Error::new(ErrorKind::Denied, message))
}

fn check_origin(headers: &HeaderMap) -> Result<(), Error> {
    let Some(origin) = lossy_header(headers, header::ORIGIN) else { return Ok(()) };
    let host = lossy_header(headers, header::HOST);
    if let Some((_scheme, origin_host)) = origin.split_once("://")
        && Some(origin_host) == host.as_deref()
    {
        return Ok(());
    }
    let message = format!("Origin {:?} is refused: web pages may not use this API", clipped(&origin, 256));
    Err(Error::new(ErrorKind::Denied, message))
}

fn is_own_host(endpoint: &Endpoint, authority: &str) -> bool {
    if authority.contains('@') {
        return false;
    }
    let Ok(authority) = authority.parse::<Authority>() else { return false };
    is_own_address(endpoint, authority.host()) || is_own_name(endpoint, authority.host())
}

fn is_own_address(endpoint: &Endpoint, host: &str) -> bool {
    let Ok(ip) = host.trim_matches(['[', ']']).parse::<IpAddr>() else { return false };
    // An address cannot be rebound, but a server on loopback is reached by no other address.
    ip.to_canonical().is_loopback() || !endpoint.address.ip().is_loopback()
}

fn is_own_name(endpoint: &Endpoint, host: &str) -> bool {
    if host.eq_ignore_ascii_case("localhost") {
        return true;
    }
    let settings = endpoint.settings.load();
    if settings.config.http.allowed_hosts.iter().any(|name| name.eq_ignore_ascii_case(host)) {
        return true;
    }
    let advertised = settings.config.store.advertise.rsplit_once(':');
    advertised.is_some_and(|(name, _port)| name.eq_ignore_ascii_case(host))
}
