//! `/v1/acl/policies` and `/v1/acl/policy/{name}`.

use axum::extract::Path;
use unmoor_state::{
    acl::AclCommand,
    command::Command,
    model::{ANONYMOUS, Policy, Refusal, Topic},
};

use super::tokens::check_enabled;
use crate::{
    api::Error,
    server::{
        access::{denied, policy},
        reply::{ApiResult, json, written_at},
        request::RequestContext,
    },
    text::clipped,
    wire::nomad::{self, Fields},
};

/// A client sees its own policies.
fn may_see(request: &RequestContext, name: &str) -> bool {
    let caller = &request.access.caller;
    if caller.is_management() || name == ANONYMOUS {
        return true;
    }
    caller.token.as_ref().is_some_and(|token| token.policies.iter().any(|own| **own == *name))
}

pub async fn list(request: RequestContext) -> ApiResult {
    check_enabled(&request)?;
    let (state, index) = request.blocking().read(Topic::Access).await?;
    let policies = state
        .policies()
        .filter(|it| it.name.starts_with(request.query.prefix()) && may_see(&request, &it.name));
    request.query.page(
        &state,
        index,
        policies,
        |policy| policy.name.to_string(),
        |_, policy| nomad::policy_stub(policy),
    )
}

pub async fn show(Path(name): Path<String>, request: RequestContext) -> ApiResult {
    check_enabled(&request)?;
    if !may_see(&request, &name) {
        return Err(denied("this request requires a management token, or one with that policy"));
    }
    let (state, index) = request.blocking().read(Topic::Access).await?;
    let policy =
        state.policy(&name).ok_or_else(|| Error::refused(Refusal::NoSuchPolicy(name.as_str().into())))?;
    json(nomad::policy(policy), index)
}

pub async fn put(Path(name): Path<String>, request: RequestContext) -> ApiResult {
    check_enabled(&request)?;
    let (own_name, description, source) = Fields::read(request.body.json()?, |body| {
        body.ignore(&["CreateIndex", "ModifyIndex", "Hash"]);
        drop(body.object("JobACL"));
        (
            body.text("Name"),
            body.text("Description").unwrap_or_default(),
            body.text("Rules").unwrap_or_default(),
        )
    })?;
    if own_name.is_some_and(|own| own != name) {
        return Err(Error::invalid("the body and the path name different policies"));
    }
    let grants = policy::read(&source).map_err(|problem| {
        Error::invalid(format!("cannot read policy {:?}: {problem}", clipped(&name, 128)))
    })?;
    let policy = Policy { name: name.into(), description, source, grants, create_index: 0, modify_index: 0 };
    let index = request.writer().try_submit(Command::Acl(AclCommand::PutPolicy(policy.into()))).await?.index;
    written_at(index)
}

pub async fn delete(Path(name): Path<String>, request: RequestContext) -> ApiResult {
    check_enabled(&request)?;
    let index = request
        .writer()
        .try_submit(Command::Acl(AclCommand::DeletePolicy { name: name.into() }))
        .await?
        .index;
    written_at(index)
}
