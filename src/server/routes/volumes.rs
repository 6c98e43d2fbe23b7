//! `/v1/volumes` and `/v1/volume/csi/{id}`: reading volumes.

use std::sync::Arc;

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::model::{Refusal, State, Topic, Volume, VolumeKey};

use crate::{
    api::{Error, lookup},
    server::{
        reply::{ApiResult, json},
        request::{ByName, RequestContext},
    },
    wire::nomad,
};

pub fn find<'s>(state: &'s State, key: &VolumeKey) -> Result<&'s Arc<Volume>, Error> {
    state.volume(key).ok_or_else(|| Error::refused(Refusal::NoSuchVolume(key.clone())))
}

pub fn volume_json(request: &RequestContext, state: &State, volume: &Volume) -> Value {
    nomad::volume(
        state,
        volume,
        &|plugin| request.context().claim_rules(plugin),
        request.context().clock.now(),
    )
}

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Volumes).await?;
    // The CLI asks for host volumes too, of which there are none.
    if request.query.text("type") == Some("host") {
        return json(json!([]), index);
    }
    let query = &request.query;
    let first = VolumeKey::new(query.first_namespace(), query.prefix());
    let matches = |volume: &Volume| {
        request.lists_namespace(&volume.key.namespace) && volume.key.id.starts_with(query.prefix())
    };
    let volumes: Box<dyn Iterator<Item = &Arc<Volume>>> = match query.text("node_id") {
        Some(typed) => {
            let (node, _name) = lookup::machine(&state, typed, lookup::SHORT_PREFIX)?;
            let attached =
                state.attachments_on(node).filter_map(|attachment| state.volume(&attachment.volume));
            Box::new(attached.filter(|volume| volume.key >= first))
        }
        // Within one namespace, the volumes that match lie next to each other.
        None => Box::new(
            state.volumes(first..).take_while(|volume| query.is_for_all_namespaces() || matches(volume)),
        ),
    };
    let volumes = volumes
        .filter(|volume| matches(volume))
        .filter(|volume| query.text("plugin_id").is_none_or(|id| *id == *volume.spec.plugin));
    request.query.page(
        &state,
        index,
        volumes,
        |volume| ByName { namespace: volume.key.namespace.clone(), id: volume.key.id.clone() },
        nomad::volume_stub,
    )
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let key = request.query.volume_key(&id);
    let (state, index) = request.blocking().read(Topic::Volume(key.clone())).await?;
    json(volume_json(&request, &state, find(&state, &key)?), index)
}
