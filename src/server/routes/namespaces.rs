//! `/v1/namespaces` and `/v1/namespace/{name}`.

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::{
    acl::AclCommand,
    command::Command,
    model::{Namespace, Refusal, Topic},
};

use crate::{
    api::Error,
    server::{
        access::denied,
        reply::{ApiResult, json, written_at},
        request::RequestContext,
    },
    wire::nomad::Fields,
};

fn namespace_json(namespace: &Namespace) -> Value {
    json!({
        "Name": namespace.name,
        "Description": namespace.description,
        "Meta": namespace.meta,
        "CreateIndex": namespace.create_index,
        "ModifyIndex": namespace.modify_index,
    })
}

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Namespaces).await?;
    let namespaces = state.namespaces().filter(|namespace| {
        namespace.name.starts_with(request.query.prefix())
            && request.access.caller.has_any_capability(&namespace.name)
    });
    request.query.page(
        &state,
        index,
        namespaces,
        |namespace| namespace.name.to_string(),
        |_, namespace| namespace_json(namespace),
    )
}

pub async fn show(Path(name): Path<String>, request: RequestContext) -> ApiResult {
    if !request.access.caller.has_any_capability(&name) {
        return Err(denied("this request requires a capability in that namespace"));
    }
    let (state, index) = request.blocking().read(Topic::Namespaces).await?;
    json(
        namespace_json(
            state.namespace(&name).ok_or_else(|| Error::refused(Refusal::NoSuchNamespace(name.into())))?,
        ),
        index,
    )
}

pub async fn create(request: RequestContext) -> ApiResult {
    put(&request, None).await
}

pub async fn update(Path(name): Path<String>, request: RequestContext) -> ApiResult {
    put(&request, Some(name)).await
}

async fn put(request: &RequestContext, path_name: Option<String>) -> ApiResult {
    let (name, description, meta) = Fields::read(request.body.json()?, |body| {
        body.ignore(&["CreateIndex", "ModifyIndex", "Hash"]);
        (body.text("Name"), body.text("Description").unwrap_or_default(), body.labels("Meta"))
    })?;
    if let (Some(name), Some(path_name)) = (&name, &path_name)
        && name != path_name
    {
        return Err(Error::invalid("the body and the path name different namespaces"));
    }
    let name = name.or(path_name).unwrap_or_default().into();
    let index = request
        .writer()
        .try_submit(Command::Acl(AclCommand::PutNamespace { name, description, meta }))
        .await?
        .index;
    written_at(index)
}

pub async fn delete(Path(name): Path<String>, request: RequestContext) -> ApiResult {
    let index = request
        .writer()
        .try_submit(Command::Acl(AclCommand::DeleteNamespace { name: name.into() }))
        .await?
        .index;
    written_at(index)
}
