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
        call::Call,
        reply::{Answer, json},
    },
    wire::nomad::Fields,
};

fn shown(namespace: &Namespace) -> Value {
    json!({
        "Name": namespace.name,
        "Description": namespace.description,
        "Meta": namespace.meta,
        "CreateIndex": namespace.create_index,
        "ModifyIndex": namespace.modify_index,
    })
}

pub async fn list(call: Call) -> Answer {
    let (state, index) = call.read(Topic::Namespaces).await?;
    let namespaces = state
        .namespaces()
        .filter(|namespace| namespace.name.starts_with(call.prefix()) && call.caller.knows(&namespace.name));
    call.page(index, namespaces, |namespace| namespace.name.to_string(), |namespace| shown(namespace))
}

pub async fn show(Path(name): Path<String>, call: Call) -> Answer {
    call.caller
        .knows(&name)
        .then_some(())
        .ok_or_else(|| denied("this takes some capability in that namespace"))?;
    let (state, index) = call.read(Topic::Namespaces).await?;
    json(
        shown(state.namespace(&name).ok_or_else(|| Error::refused(Refusal::NoSuchNamespace(name.into())))?),
        index,
    )
}

pub async fn create(call: Call) -> Answer {
    put(&call, None).await
}

pub async fn update(Path(name): Path<String>, call: Call) -> Answer {
    put(&call, Some(name)).await
}

async fn put(call: &Call, path_name: Option<String>) -> Answer {
    let (name, description, meta) = Fields::read(call.body()?, |body| {
        body.ignore(&["CreateIndex", "ModifyIndex", "Hash"]);
        (body.text("Name"), body.text("Description").unwrap_or_default(), body.labels("Meta"))
    })?;
    if name.is_some() && path_name.is_some() && name != path_name {
        return Err(Error::invalid("the body and the path name different namespaces"));
    }
    let name = name.or(path_name).unwrap_or_default().into();
    let index = call.write(Command::Acl(AclCommand::PutNamespace { name, description, meta })).await?.index;
    json(json!({ "Index": index }), index)
}

pub async fn delete(Path(name): Path<String>, call: Call) -> Answer {
    let index = call.write(Command::Acl(AclCommand::DeleteNamespace { name: name.into() })).await?.index;
    json(json!({ "Index": index }), index)
}
