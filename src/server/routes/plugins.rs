//! `/v1/plugins` and `/v1/plugin/csi/{id}`.

use axum::extract::Path;
use serde_json::json;
use unmoor_state::{
    command::Command,
    model::{Refusal, Topic},
    volume::VolumeCommand,
};

use crate::{
    api::Error,
    server::{
        call::Call,
        reply::{Answer, json},
    },
    wire::nomad,
};

pub async fn list(call: Call) -> Answer {
    let (state, index) = call.read(Topic::Plugins).await?;
    let plugins = state.plugins().filter(|plugin| plugin.id.starts_with(call.prefix()));
    call.page(index, plugins, |plugin| plugin.id.to_string(), |plugin| nomad::plugin_stub(&state, plugin))
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Plugins).await?;
    let plugin =
        state.plugin(&id).ok_or_else(|| Error::refused(Refusal::NoSuchPlugin(id.as_str().into())))?;
    json(nomad::plugin(&state, plugin, |namespace| call.lists(namespace)), index)
}

pub async fn delete(Path(id): Path<String>, call: Call) -> Answer {
    let index = call.write(Command::Volume(VolumeCommand::DeletePlugin { plugin: id.into() })).await?.index;
    json(json!({ "Index": index }), index)
}
