//! `/v1/plugins` and `/v1/plugin/csi/{id}`.

use axum::extract::Path;
use unmoor_state::{
    command::Command,
    model::{Refusal, Topic},
    volume::VolumeCommand,
};

use crate::{
    api::Error,
    server::{
        reply::{ApiResult, json, written_at},
        request::RequestContext,
    },
    wire::nomad,
};

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Plugins).await?;
    let plugins = state.plugins().filter(|plugin| plugin.id.starts_with(request.query.prefix()));
    request.query.page(&state, index, plugins, |plugin| plugin.id.to_string(), nomad::plugin_stub)
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Plugins).await?;
    let plugin =
        state.plugin(&id).ok_or_else(|| Error::refused(Refusal::NoSuchPlugin(id.as_str().into())))?;
    json(nomad::plugin(&state, plugin, |namespace| request.lists_namespace(namespace)), index)
}

pub async fn delete(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let index = request
        .writer()
        .try_submit(Command::Volume(VolumeCommand::DeletePlugin { plugin: id.into() }))
        .await?
        .index;
    written_at(index)
}
