//! `/v1/acl/bootstrap`, `/v1/acl/tokens` and `/v1/acl/token`.

use std::sync::Arc;

use axum::extract::Path;
use serde_json::json;
use unmoor_state::{
    acl::AclCommand,
    command::Command,
    model::{ClockOffset, Name, Refusal, SecretHash, Timestamp, Token, TokenId, TokenKind, Topic},
};
use uuid::Uuid;

use crate::{
    api::Error,
    server::{
        access::Need,
        call::Call,
        listing::ByAge,
        reply::{Answer, json},
    },
    wire::nomad::{self, Fields},
};

pub fn check_enabled(call: &Call) -> Result<(), Error> {
    let is_enabled = call.api.tuning.load().config.acl.enabled;
    is_enabled
        .then_some(())
        .ok_or_else(|| Error::invalid("ACL support disabled; set [acl] enabled = true on the server"))
}

fn accessor(call: &Call, typed: &str) -> Result<TokenId, Error> {
    check_enabled(call)?;
    // It may be a secret, given by mistake, so it is not repeated.
    typed
        .parse()
        .map_err(|_| Error::invalid("a token's accessor ID is a UUID; `nomad acl token list` shows them"))
}

fn new_token(secret: &str, name: String, kind: TokenKind) -> Token {
    Token {
        accessor: Uuid::new_v4().into(),
        secret: SecretHash::of(secret),
        name,
        kind,
        policies: Vec::new(),
        global: true,
        expires_at: None,
        created_at: Timestamp::EPOCH,
        create_index: 0,
        modify_index: 0,
    }
}

async fn written(call: &Call, command: Command, id: TokenId, secret: &str) -> Answer {
    let index = call.write(command).await?.index;
    let state = call.state();
    json(state.token(id).map(|token| nomad::token(&state, token, secret)), index)
}

pub async fn bootstrap(call: Call) -> Answer {
    check_enabled(&call)?;
    let secret = Fields::read(call.body()?, |body| body.text("BootstrapSecret"))?
        .unwrap_or_else(|| Uuid::new_v4().to_string());
    if !secret.parse::<Uuid>().is_ok_and(|id| !id.is_nil()) {
        return Err(Error::invalid("BootstrapSecret must be a random UUID"));
    }
    let token = Arc::new(new_token(&secret, "Bootstrap Token".into(), TokenKind::Management));
    let (id, reset) = (token.accessor, call.api.tuning.load().config.acl.bootstrap_reset);
    written(&call, Command::Acl(AclCommand::Bootstrap { token, reset }), id, &secret).await
}

fn described(body: &mut Fields) -> (String, TokenKind, Vec<Name>) {
    body.ignore(&["AccessorID", "Hash", "CreateTime", "CreateIndex", "ModifyIndex"]);
    let (name, kind) = (
        body.text("Name").unwrap_or_default(),
        body.choice("Type", &nomad::TOKEN_KINDS).unwrap_or(TokenKind::Client),
    );
    (name, kind, body.texts("Policies").into_iter().map(Name::from).collect())
}

fn expiry(body: &mut Fields, offset: ClockOffset, now: Timestamp) -> Option<Timestamp> {
    let span =
        body.text("ExpirationTTL").map(|text| humantime::parse_duration(&text).ok().map(|span| now + span));
    let time = body
        .text("ExpirationTime")
        .map(|text| humantime::parse_rfc3339(&text).ok().map(|time| offset.timestamp(time.into())));
    let at = span.or(time)?.filter(|at| now < *at);
    if at.is_none() {
        body.problem(
            "ExpirationTTL",
            "must be a duration such as \"8h\", or ExpirationTime a time to come, in UTC",
        );
    }
    at
}

pub async fn create(call: Call) -> Answer {
    check_enabled(&call)?;
    let secret = Uuid::new_v4().to_string();
    let token = Fields::read(call.body()?, |body| {
        let (name, kind, policies) = described(body);
        let (global, expires_at) = (
            body.flag("Global").unwrap_or(false),
            expiry(body, call.state().clock_offset(), call.context().clock.now()),
        );
        Token { policies, global, expires_at, ..new_token(&secret, name, kind) }
    })?;
    let id = token.accessor;
    written(&call, Command::Acl(AclCommand::CreateToken(token.into())), id, &secret).await
}

/// The CLI sends back all that it read. A token's secret, scope and expiry never change.
pub async fn update(Path(id): Path<String>, call: Call) -> Answer {
    let token = accessor(&call, &id)?;
    let (name, kind, policies) = Fields::read(call.body()?, |body| {
        body.ignore(&["SecretID", "Global", "ExpirationTime", "ExpirationTTL"]);
        described(body)
    })?;
    written(&call, Command::Acl(AclCommand::UpdateToken { token, name, kind, policies }), token, "").await
}

pub async fn delete(Path(id): Path<String>, call: Call) -> Answer {
    let index =
        call.write(Command::Acl(AclCommand::DeleteToken { token: accessor(&call, &id)? })).await?.index;
    json(json!({ "Index": index }), index)
}

pub async fn list(call: Call) -> Answer {
    check_enabled(&call)?;
    let (state, index) = call.read(Topic::Access).await?;
    let only_global = call.flag("global")?;
    let tokens = call.id_range::<TokenId>().into_iter().flat_map(|ids| state.tokens(ids));
    call.page_by_age(
        index,
        tokens.filter(|token| token.global || !only_global),
        |token| ByAge { create_index: token.create_index, id: token.accessor.0 },
        |token| nomad::token(&state, token, ""),
    )
}

pub async fn own(call: Call) -> Answer {
    check_enabled(&call)?;
    let state = call.state();
    json(
        call.caller.token.as_ref().map(|token| nomad::token(&state, token, call.token().unwrap_or_default())),
        state.index(),
    )
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    let id = accessor(&call, &id)?;
    if call.accessor() != Some(id) {
        call.caller.check(Need::Management, "")?;
    }
    let (state, index) = call.read(Topic::Access).await?;
    json(
        nomad::token(&state, state.token(id).ok_or(Refusal::NoSuchToken(id)).map_err(Error::refused)?, ""),
        index,
    )
}
