//! `/v1/status/leader` and `/v1/agent/members`.

use serde_json::{Value, json};

use crate::{
    api::Error,
    leader::state::Role,
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
    store::Member,
};

fn own_address(request: &RequestContext) -> String {
    match request.role_context.role {
        Role::Alone => request.api.endpoint.address.to_string(),
        Role::Leader | Role::Follower(_) => {
            request.api.endpoint.settings.load().config.store.advertise.clone()
        }
    }
}

pub async fn leader(request: RequestContext) -> ApiResult {
    let address = match &request.role_context.role {
        Role::Follower(Some(leader)) => leader.clone(),
        _ if request.api.leader_state.is_current(&request.role_context) => own_address(&request),
        _ => return Err(Error::unavailable(request.api.leader_state.no_leader())),
    };
    json(address, request.state().index())
}

fn member(Member { address, version }: &Member, status: &str) -> Value {
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    json!({
        "Name": format!("{address}.global"),
        "Addr": host.trim_matches(['[', ']']),
        "Port": port.parse::<u16>().unwrap_or_default(),
        "Status": status,
        "Tags": { "role": "nomad", "region": "global", "dc": "dc1", "port": port, "build": version, "vsn": "1" },
    })
}

pub async fn members(request: RequestContext) -> ApiResult {
    let address = own_address(&request);
    let members = match request.role_context.role {
        Role::Alone => vec![Member { address: address.clone(), version: env!("CARGO_PKG_VERSION").into() }],
        Role::Leader | Role::Follower(_) => request.api.leader_state.election.borrow().members.clone(),
    };
    let status =
        if request.api.leader_state.knows_a_leader(&request.role_context) { "alive" } else { "unknown" };
    let members: Vec<Value> = members.iter().map(|it| member(it, status)).collect();
    json(
        json!({ "ServerName": address, "ServerRegion": "global", "ServerDC": "dc1", "Members": members }),
        request.state().index(),
    )
}
