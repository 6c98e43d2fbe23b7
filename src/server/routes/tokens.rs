//! `/v1/acl/bootstrap`, `/v1/acl/tokens` and `/v1/acl/token`.

use std::sync::Arc;

use axum::extract::Path;
use unmoor_state::{
    acl::AclCommand,
    command::Command,
    model::{ClockOffset, Name, Refusal, SecretHash, Timestamp, Token, TokenId, TokenKind, Topic},
};
use uuid::Uuid;

use crate::{
    api::Error,
    server::{
        reply::{ApiResult, json, written_at},
        request::{ByAge, RequestContext},
    },
    wire::nomad::{self, Fields},
};

pub fn check_enabled(request: &RequestContext) -> Result<(), Error> {
    if !request.api.endpoint.is_acl_enabled() {
        return Err(Error::invalid("ACL support disabled; set [acl] enabled = true on the server"));
    }
    Ok(())
}

fn accessor(request: &RequestContext, typed: &str) -> Result<TokenId, Error> {
    check_enabled(request)?;
    // The text may be a secret, given by mistake, so the error does not repeat it.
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

async fn write_token(request: &RequestContext, command: Command, id: TokenId, secret: &str) -> ApiResult {
    let index = request.writer().try_submit(command).await?.index;
    let state = request.state();
    json(state.token(id).map(|token| nomad::token(&state, token, secret)), index)
}

pub async fn bootstrap(request: RequestContext) -> ApiResult {
    check_enabled(&request)?;
    let secret = Fields::read(request.body.json()?, |body| body.text("BootstrapSecret"))?
        .unwrap_or_else(|| Uuid::new_v4().to_string());
    if !secret.parse::<Uuid>().is_ok_and(|id| !id.is_nil()) {
        return Err(Error::invalid("BootstrapSecret must be a random UUID"));
    }
    let token = Arc::new(new_token(&secret, "Bootstrap Token".into(), TokenKind::Management));
    let id = token.accessor;
    let reset = request.api.endpoint.settings.load().config.acl.bootstrap_reset;
    write_token(&request, Command::Acl(AclCommand::Bootstrap { token, reset }), id, &secret).await
}

/// The fields of a token that an update may change.
struct EditableFields {
    name: String,
    kind: TokenKind,
    policies: Vec<Name>,
}

fn editable_fields(body: &mut Fields) -> EditableFields {
    body.ignore(&["AccessorID", "Hash", "CreateTime", "CreateIndex", "ModifyIndex"]);
    EditableFields {
        name: body.text("Name").unwrap_or_default(),
        kind: body.choice("Type", &nomad::TOKEN_KINDS).unwrap_or(TokenKind::Client),
        policies: body.texts("Policies").into_iter().map(Name::from).collect(),
    }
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
            "must be a duration such as \"8h\", or ExpirationTime a time in the future, in UTC",
        );
    }
    at
}

pub async fn create(request: RequestContext) -> ApiResult {
    check_enabled(&request)?;
    let secret = Uuid::new_v4().to_string();
    let token = Fields::read(request.body.json()?, |body| {
        let EditableFields { name, kind, policies } = editable_fields(body);
        let global = body.flag("Global").unwrap_or(false);
        let expires_at = expiry(body, request.state().clock_offset(), request.context().clock.now());
        Token { policies, global, expires_at, ..new_token(&secret, name, kind) }
    })?;
    let id = token.accessor;
    write_token(&request, Command::Acl(AclCommand::CreateToken(token.into())), id, &secret).await
}

/// The CLI sends back all that it read. A token's secret, scope and expiry never change.
pub async fn update(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let token = accessor(&request, &id)?;
    let EditableFields { name, kind, policies } = Fields::read(request.body.json()?, |body| {
        body.ignore(&["SecretID", "Global", "ExpirationTime", "ExpirationTTL"]);
        editable_fields(body)
    })?;
    write_token(&request, Command::Acl(AclCommand::UpdateToken { token, name, kind, policies }), token, "")
        .await
}

pub async fn delete(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let index = request
        .writer()
        .try_submit(Command::Acl(AclCommand::DeleteToken { token: accessor(&request, &id)? }))
        .await?
        .index;
    written_at(index)
}

pub async fn list(request: RequestContext) -> ApiResult {
    check_enabled(&request)?;
    let (state, index) = request.blocking().read(Topic::Access).await?;
    let only_global = request.query.flag("global")?;
    let tokens = request.query.id_range::<TokenId>().into_iter().flat_map(|ids| state.tokens(ids));
    request.query.page_by_age(
        &state,
        index,
        tokens.filter(|token| token.global || !only_global),
        |token| ByAge { create_index: token.create_index, id: token.accessor.0 },
        |state, token| nomad::token(state, token, ""),
    )
}

pub async fn own(request: RequestContext) -> ApiResult {
    check_enabled(&request)?;
    let state = request.state();
    json(
        request
            .access
            .caller
            .token
            .as_ref()
            .map(|token| nomad::token(&state, token, request.secret().unwrap_or_default())),
        state.index(),
    )
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let id = accessor(&request, &id)?;
    if request.access.caller.accessor() != Some(id) {
        request.access.caller.require_management()?;
    }
    let (state, index) = request.blocking().read(Topic::Access).await?;
    json(
        nomad::token(&state, state.token(id).ok_or(Refusal::NoSuchToken(id)).map_err(Error::refused)?, ""),
        index,
    )
}
