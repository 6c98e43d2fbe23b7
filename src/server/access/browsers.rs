//! Keeps web pages out. A page can send requests to loopback, directly (it then has a foreign
//! `Origin`) or by pointing its own name at 127.0.0.1 (it then has a foreign `Host`).

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, header, uri::Authority},
    middleware::Next,
    response::Response,
};

use super::Api;
use crate::{
    api::{Error, ErrorKind},
    text::clipped,
};

fn is_own_host(api: &Api, authority: &str) -> bool {
    let Some(authority) = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@')) else {
        return false;
    };
    let host = authority.host();
    // An address cannot be rebound, but a server on loopback is reached by no other.
    let is_own_address = |ip: IpAddr| ip.to_canonical().is_loopback() || !api.address.ip().is_loopback();
    host.trim_matches(['[', ']']).parse().is_ok_and(is_own_address)
        || api
            .tuning
            .load()
            .config
            .http
            .allowed_hosts
            .iter()
            .map(String::as_str)
            .chain(["localhost"])
            .chain(api.tuning.load().config.store.advertise.rsplit_once(':').map(|(host, _)| host))
            .any(|name| name.eq_ignore_ascii_case(host))
}

pub(super) async fn refuse_browsers(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Result<Response, Error> {
    check(&api, request.headers())?;
    Ok(next.run(request).await)
}

fn check(api: &Api, headers: &HeaderMap) -> Result<(), Error> {
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    let (host, origin) = (text(header::HOST), text(header::ORIGIN));
    let denied = |message: String| Err(Error::new(ErrorKind::Denied, message));
    // With access control on, a page that reaches the server still has no token.
    let is_guarded = api.tuning.load().config.acl.enabled;
    if let Some(host) = host.as_deref().filter(|host| !is_guarded && !is_own_host(api, host)) {
        let host = clipped(host, 256);
        return denied(format!(
            "Host {host:?} is not this server; use its address, or add the name to [http] allowed_hosts"
        ));
    }
    let is_same =
        |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| Some(rest) == host.as_deref());
    if let Some(origin) = origin.as_deref().filter(|origin| !is_same(origin)) {
        return denied(format!(
            "Origin {:?} is refused: web pages may not use this API",
            clipped(origin, 256)
        ));
    }
    Ok(())
}
