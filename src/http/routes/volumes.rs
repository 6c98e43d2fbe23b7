//! `/v1/volumes` and `/v1/volume/csi/{id}`: the volumes themselves.

use std::sync::Arc;

use axum::extract::Path;
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::time::Instant;
use unmoor_state::{
    CallKind, Capability, Code, Command, Index, Refusal, State, Topic, Volume, VolumeKey, VolumeSpec,
};

use crate::{
    Error, ErrorKind,
    http::{
        call::Call,
        nomad,
        reply::{Answer, json},
    },
    lookup,
};

pub fn find<'s>(state: &'s State, key: &VolumeKey) -> Result<&'s Arc<Volume>, Error> {
    state.volume(key).ok_or_else(|| Error::refused(Refusal::NoSuchVolume(key.clone())))
}

fn shown(call: &Call, state: &State, volume: &Volume) -> Value {
    nomad::volume(state, volume, &|plugin| call.hub().claim_rules(plugin), call.hub().clock.now())
}

pub async fn list(call: Call) -> Answer {
    let (state, index) = call.read(Topic::Volumes).await?;
    // The CLI asks for host volumes too, of which there are none.
    if call.text("type") == Some("host") {
        return json(json!([]), index);
    }
    let first = VolumeKey::new(if call.namespace() == "*" { "" } else { call.namespace() }, call.prefix());
    let resume = call.text("next_token").map(|token| token.split_once('.').unwrap_or((token, "")));
    let from =
        resume.map(|(namespace, id)| VolumeKey::new(namespace, id)).into_iter().fold(first, VolumeKey::max);
    let is_named =
        |volume: &Volume| call.lists(&volume.key.namespace) && volume.key.id.starts_with(call.prefix());
    let volumes: Box<dyn Iterator<Item = &Arc<Volume>>> = match call.text("node_id") {
        Some(typed) => {
            let attachments = state.attachments_on(lookup::machine(&state, typed, lookup::SHORT_PREFIX)?.0);
            Box::new(
                attachments
                    .filter_map(|attachment| state.volume(&attachment.volume))
                    .filter(|volume| volume.key >= from),
            )
        }
        None => {
            Box::new(state.volumes(from..).take_while(|volume| call.namespace() == "*" || is_named(volume)))
        }
    };
    let volumes = volumes.filter(|volume| {
        is_named(volume) && call.text("plugin_id").is_none_or(|id| *id == *volume.spec.plugin)
    });
    call.page(
        index,
        volumes,
        |volume| format!("{}.{}", volume.key.namespace, volume.key.id),
        |volume| nomad::volume_stub(&state, volume),
    )
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    let key = call.volume_key(&id);
    let (state, index) = call.read(Topic::Volume(key.clone())).await?;
    json(shown(&call, &state, find(&state, &key)?), index)
}

/// Puts a call to the volume's controller. A failure gets the status that says whose it is.
async fn ask(
    call: &Call,
    kind: CallKind,
    key: &VolumeKey,
    spec: &Arc<VolumeSpec>,
    deadline: Instant,
) -> (unmoor_state::Answer, Result<(), Error>) {
    let answer = call.hub().ask_controller(kind, key, spec, deadline).await;
    let error_kind = match answer.code {
        Code::Ok => return (answer, Ok(())),
        Code::AlreadyExists | Code::FailedPrecondition | Code::ResourceExhausted => ErrorKind::Conflict,
        code if code.is_final() || code == Code::NotFound => ErrorKind::Invalid,
        _ => ErrorKind::Unavailable,
    };
    let message = format!(
        "the {kind} of volume {key} by plugin {} failed: {}: {}",
        spec.plugin, answer.code, answer.message
    );
    (answer, Err(Error::new(error_kind, message)))
}

fn deadline(call: &Call, spec: &VolumeSpec) -> Instant {
    Instant::now() + call.hub().claim_rules(&spec.plugin).call_timeout
}

/// The volumes of a request, with what they leave out taken from those that are registered.
/// `stand_in` gives the external ID of a new one that has none.
fn read(
    call: &Call,
    path_id: &str,
    stand_in: fn(&VolumeKey) -> String,
) -> Result<Vec<(VolumeKey, Arc<VolumeSpec>)>, Error> {
    let (state, volumes) = (call.state(), nomad::read_volumes(call.body()?, call.namespace())?);
    volumes.iter().try_for_each(|(key, _)| call.require(&key.namespace))?;
    if volumes.first().is_some_and(|(key, _)| !key.id.is_empty())
        && volumes.iter().all(|(key, _)| *key.id != *path_id)
    {
        return Err(Error::invalid("the path names a volume that is not in the body"));
    }
    let complete = |(key, mut spec): (VolumeKey, VolumeSpec)| {
        let old = state.volume(&key).map(|old| &old.spec);
        if spec.external_id.is_empty() {
            spec.external_id = old.map_or_else(|| stand_in(&key), |old| old.external_id.clone());
        }
        // The provider gave these when it created the volume.
        if let Some(old) = old {
            spec.capacity_bytes = old.capacity_bytes;
            spec.context = if spec.context.is_empty() { old.context.clone() } else { spec.context };
            spec.topologies = if spec.request.required == old.request.required {
                old.topologies.clone()
            } else {
                spec.topologies
            };
        }
        (key, Arc::new(spec))
    };
    let volumes: Vec<_> = volumes.into_iter().map(complete).collect();
    let outgrown =
        volumes.iter().find(|(_, spec)| (1..spec.request.min_bytes).contains(&spec.capacity_bytes));
    match outgrown {
        Some((key, _)) => Err(Error::invalid(format!(
            "volume {key} is smaller than capacity_min, and unmoor does not expand volumes"
        ))),
        None => call.rehearse(&Command::RegisterVolumes(volumes.clone())).map(|()| volumes),
    }
}

async fn store(call: &Call, volumes: Vec<(VolumeKey, Arc<VolumeSpec>)>) -> Result<Index, Error> {
    Ok(call.hub().store.submit(Command::RegisterVolumes(volumes)).await.map_err(Error::unsubmitted)?.index)
}

fn registered(call: &Call, volumes: &[(VolumeKey, Arc<VolumeSpec>)], index: Index) -> Answer {
    let state = call.state();
    let volumes =
        volumes.iter().filter_map(|(key, _)| state.volume(key)).map(|volume| shown(call, &state, volume));
    json(json!({ "Volumes": volumes.collect::<Value>(), "Warnings": "", "Index": index }), index)
}

pub async fn register(Path(id): Path<String>, call: Call) -> Answer {
    let (volumes, state, call) = (read(&call, &id, |key| key.id.to_string())?, call.state(), &call);
    let needs_word = volumes
        .iter()
        .filter(|(_, spec)| state.plugin(&spec.plugin).is_some_and(|plugin| plugin.controller_required));
    try_join_all(needs_word.map(|(key, spec)| async move {
        ask(call, CallKind::Validate, key, spec, deadline(call, spec)).await.1
    }))
    .await?;
    registered(call, &volumes, store(call, volumes.clone()).await?)
}

fn check_can_create(call: &Call, spec: &VolumeSpec) -> Result<(), Error> {
    match call.state().plugin(&spec.plugin).is_some_and(|plugin| plugin.can(Capability::Create)) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "plugin {} cannot create or delete volumes; use `register` and `deregister`",
            spec.plugin
        ))),
    }
}

/// Each is registered as soon as it exists, so that a later failure leaves no storage unaccounted for.
pub async fn create(Path(id): Path<String>, call: Call) -> Answer {
    let (volumes, mut index) = (read(&call, &id, |key| format!("(the disk of {key}, not yet created)"))?, 0);
    volumes.iter().try_for_each(|(_, spec)| check_can_create(&call, spec))?;
    for (key, spec) in &volumes {
        let mut spec = VolumeSpec::clone(spec);
        if call.state().volume(key).is_none() {
            let (made, outcome) =
                ask(&call, CallKind::Create, key, &Arc::new(spec.clone()), deadline(&call, &spec)).await;
            outcome?;
            (spec.external_id, spec.capacity_bytes, spec.topologies) =
                (made.external_id, made.capacity_bytes, made.topologies);
            spec.context.extend(made.context);
        }
        index = store(&call, vec![(key.clone(), Arc::new(spec))]).await.map_err(|error| {
            Error::new(
                error.kind(),
                format!("the provider has volume {key}, but it is not registered: {error}"),
            )
        })?;
    }
    registered(&call, &volumes, index)
}

pub async fn deregister(Path(id): Path<String>, call: Call) -> Answer {
    let (volume, force) = (call.volume_key(&id), call.flag("force")?);
    let index = call.write(Command::DeregisterVolume { volume: volume.clone(), force }).await?.index;
    tracing::info!(%volume, force, "a volume was deregistered");
    json(json!({ "Index": index }), index)
}

pub async fn delete(Path(id): Path<String>, call: Call) -> Answer {
    let volume = call.volume_key(&id);
    let mut spec = VolumeSpec::clone(&find(&call.state(), &volume)?.spec);
    check_can_create(&call, &spec)?;
    let given = call
        .header("x-nomad-csi-secrets")
        .into_iter()
        .flat_map(|pairs| pairs.split(','))
        .filter_map(|pair| pair.split_once('='));
    spec.secrets.0.extend(given.map(|(key, value)| (key.to_owned(), value.to_owned())));
    let (deadline, span) = (deadline(&call, &spec), call.hub().claim_rules(&spec.plugin).call_timeout);
    call.write(Command::MarkDeleting { volume: volume.clone(), span: Some(span) }).await?;
    let (answer, outcome) = ask(&call, CallKind::Delete, &volume, &Arc::new(spec), deadline).await;
    let next = match outcome {
        Ok(()) => Command::DeregisterVolume { volume, force: false },
        Err(error) if answer.code.is_timeout() => return Err(error),
        Err(_) => Command::MarkDeleting { volume, span: None },
    };
    let index = call.hub().store.submit(next).await.map_err(Error::unsubmitted)?.index;
    outcome.and(json(json!({ "Index": index }), index))
}
