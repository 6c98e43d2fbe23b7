//! `/v1/status/leader` and `/v1/agent/members`.

use serde_json::{Value, json};

use crate::{
    api::Error,
    leader::state::Role,
    server::{
        call::Call,
        reply::{Answer, json},
    },
    store::Member,
};

fn own_address(call: &Call) -> String {
    match call.seat.role {
        Role::Alone => call.api.address.to_string(),
        Role::Leader | Role::Follower(_) => call.api.tuning.load().config.store.advertise.clone(),
    }
}

pub async fn leader(call: Call) -> Answer {
    let address = match &call.seat.role {
        Role::Follower(Some(leader)) => leader.clone(),
        _ if call.api.post.is_current(&call.seat) => own_address(&call),
        _ => return Err(Error::unavailable(call.api.post.no_leader())),
    };
    json(address, call.state().index())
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

pub async fn members(call: Call) -> Answer {
    let (address, news) = (own_address(&call), call.api.post.news.borrow().clone());
    let members = match call.seat.role {
        Role::Alone => vec![Member { address: address.clone(), version: env!("CARGO_PKG_VERSION").into() }],
        Role::Leader | Role::Follower(_) => news.members,
    };
    let status = if call.api.post.knows_a_leader(&call.seat) { "alive" } else { "unknown" };
    let members: Vec<Value> = members.iter().map(|it| member(it, status)).collect();
    json(
        json!({ "ServerName": address, "ServerRegion": "global", "ServerDC": "dc1", "Members": members }),
        call.state().index(),
    )
}
