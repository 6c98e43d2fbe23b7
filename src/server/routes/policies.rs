//! `/v1/acl/policies` and `/v1/acl/policy/{name}`.

use axum::extract::Path;
use serde_json::json;
use unmoor_state::{
    acl::AclCommand,
    command::Command,
    model::{ANONYMOUS, Policy, Refusal, Topic},
};

use super::tokens::check_enabled;
use crate::{
    api::Error,
    server::{
        access::denied,
        call::Call,
        policy,
        reply::{Answer, json},
    },
    text::clipped,
    wire::nomad::{self, Fields},
};

/// A client sees its own policies.
fn may_see(call: &Call, name: &str) -> bool {
    let is_own =
        call.caller.token.as_ref().is_some_and(|token| token.policies.iter().any(|own| **own == *name));
    call.caller.is_manager() || is_own || name == ANONYMOUS
}

pub async fn list(call: Call) -> Answer {
    check_enabled(&call)?;
    let (state, index) = call.read(Topic::Access).await?;
    let policies =
        state.policies().filter(|it| it.name.starts_with(call.prefix()) && may_see(&call, &it.name));
    call.page(index, policies, |policy| policy.name.to_string(), |policy| nomad::policy(policy, false))
}

pub async fn show(Path(name): Path<String>, call: Call) -> Answer {
    check_enabled(&call)?;
    may_see(&call, &name)
        .then_some(())
        .ok_or_else(|| denied("this takes a management token, or one with that policy"))?;
    let (state, index) = call.read(Topic::Access).await?;
    json(
        nomad::policy(
            state.policy(&name).ok_or_else(|| Error::refused(Refusal::NoSuchPolicy(name.as_str().into())))?,
            true,
        ),
        index,
    )
}

pub async fn put(Path(name): Path<String>, call: Call) -> Answer {
    check_enabled(&call)?;
    let (own_name, description, source) = Fields::read(call.body()?, |body| {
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
    let index = call.write(Command::Acl(AclCommand::PutPolicy(policy.into()))).await?.index;
    json(json!({ "Index": index }), index)
}

pub async fn delete(Path(name): Path<String>, call: Call) -> Answer {
    check_enabled(&call)?;
    let index = call.write(Command::Acl(AclCommand::DeletePolicy { name: name.into() })).await?.index;
    json(json!({ "Index": index }), index)
}
