//! Registers, creates and deletes volumes, each of which may need a call to the controller plugin.

use super::{
    fencing,
    volumes::{find, volume_json},
};
use crate::{
    api::{
        Error, ErrorKind,
        nodes::{NOT_CONFIRMED_BECAUSE, UNCONFIRMED},
    },
    server::{
        reply::{ApiResult, json, written_at},
        request::RequestContext,
    },
    wire::nomad,
};
use axum::extract::Path;
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use std::{collections::BTreeSet, sync::Arc};
use tokio::time::Instant;
use unmoor_state::{
    command::Command,
    model::{CallKind, Capability, Code, Index, State, VolumeKey, VolumeSpec},
    volume::VolumeCommand,
};

/// Calls the volume's controller. A failure's status says whether the request or the plugin is at fault.
async fn call_controller(
    request: &RequestContext,
    kind: CallKind,
    key: &VolumeKey,
    spec: &Arc<VolumeSpec>,
    deadline: Instant,
) -> (unmoor_state::model::Answer, Result<(), Error>) {
    let answer = request.context().csi.ask_controller(kind, key, spec, deadline).await;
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

fn call_deadline(request: &RequestContext, spec: &VolumeSpec) -> Instant {
    Instant::now() + request.context().claim_rules(&spec.plugin).call_timeout
}

/// The volumes of a request, with what they leave out taken from those that are registered.
/// `default_external_id` gives the external ID of a new one that has none.
fn read_volumes(
    request: &RequestContext,
    path_id: &str,
    default_external_id: fn(&VolumeKey) -> String,
) -> Result<Vec<(VolumeKey, Arc<VolumeSpec>)>, Error> {
    let state = request.state();
    let given = nomad::read_volumes(request.body.json()?, request.query.namespace())?;
    for (key, _) in &given {
        request.access.require(&key.namespace)?;
    }
    let has_ids = given.first().is_some_and(|(key, _)| !key.id.is_empty());
    let has_path_id = given.iter().any(|(key, _)| *key.id == *path_id);
    if has_ids && !has_path_id {
        return Err(Error::invalid("the path names a volume that is not in the body"));
    }
    let mut volumes = Vec::new();
    for (key, mut spec) in given {
        if let Some(registered) = state.volume(&key) {
            keep_provider_fields(&mut spec, &registered.spec);
        } else if spec.external_id.is_empty() {
            spec.external_id = default_external_id(&key);
        }
        let is_capacity_known = spec.capacity_bytes > 0;
        if is_capacity_known && spec.capacity_bytes < spec.request.min_bytes {
            return Err(Error::invalid(format!(
                "volume {key} is smaller than capacity_min, and unmoor does not expand volumes"
            )));
        }
        volumes.push((key, Arc::new(spec)));
    }
    request.writer().dry_run(&Command::Volume(VolumeCommand::Register(volumes.clone())))?;
    Ok(volumes)
}

/// Keeps what the provider reported when it created the volume.
fn keep_provider_fields(spec: &mut VolumeSpec, registered: &VolumeSpec) {
    spec.capacity_bytes = registered.capacity_bytes;
    if spec.external_id.is_empty() {
        spec.external_id = registered.external_id.clone();
    }
    if spec.context.is_empty() {
        spec.context = registered.context.clone();
    }
    if spec.request.requires_same_topologies(&registered.request) {
        spec.topologies = registered.topologies.clone();
    }
}

async fn store_volumes(
    request: &RequestContext,
    volumes: Vec<(VolumeKey, Arc<VolumeSpec>)>,
) -> Result<Index, Error> {
    Ok(request.writer().submit(VolumeCommand::Register(volumes)).await?.index)
}

/// The reply to a registration or a creation. It adds the warnings about the plugins, and logs them all.
fn registration_reply(
    request: &RequestContext,
    volumes: &[(VolumeKey, Arc<VolumeSpec>)],
    mut warnings: Vec<String>,
    index: Index,
) -> ApiResult {
    let state = request.state();
    let plugin_ids: BTreeSet<&str> = volumes.iter().map(|(_, spec)| &*spec.plugin).collect();
    let plugins = plugin_ids.into_iter().filter_map(|id| state.plugin(id));
    warnings.extend(plugins.filter_map(|plugin| fencing::plugin_warning(request.context(), plugin)));
    for warning in &warnings {
        tracing::warn!("{warning}");
    }
    let volumes = volumes
        .iter()
        .filter_map(|(key, _)| state.volume(key))
        .map(|volume| volume_json(request, &state, volume));
    json(
        json!({ "Volumes": volumes.collect::<Value>(), "Warnings": warnings.join("\n"), "Index": index }),
        index,
    )
}

/// Has the controller validate a volume. Returns a warning if it accepts the volume with a reservation.
async fn validate(
    request: &RequestContext,
    key: &VolumeKey,
    spec: &Arc<VolumeSpec>,
) -> Result<Option<String>, Error> {
    let (answer, outcome) =
        call_controller(request, CallKind::Validate, key, spec, call_deadline(request, spec)).await;
    let reservation = match (outcome, answer.message.trim()) {
        (Ok(()), "") => return Ok(None),
        (Ok(()), message) => message,
        // An agent of version 0.2.0 passes a missing confirmation on as a refusal with no reason.
        (Err(_), NOT_CONFIRMED_BECAUSE) => UNCONFIRMED,
        (Err(error), _) => return Err(error),
    };
    Ok(Some(format!("plugin {} was asked about volume {key}: {reservation}", spec.plugin)))
}

pub async fn register(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let volumes = read_volumes(&request, &id, |key| key.id.to_string())?;
    let state = request.state();
    let validations = volumes
        .iter()
        .filter(|(_, spec)| state.plugin(&spec.plugin).is_some_and(|plugin| plugin.controller_required))
        .map(|(key, spec)| validate(&request, key, spec));
    let warnings = try_join_all(validations).await?.into_iter().flatten().collect();
    let index = store_volumes(&request, volumes.clone()).await?;
    registration_reply(&request, &volumes, warnings, index)
}

/// Creating a volume that exists copies no data into it, so the request must not name a new source.
fn check_source_is_unchanged(state: &State, key: &VolumeKey, spec: &VolumeSpec) -> Result<(), Error> {
    let Some(volume) = state.volume(key) else { return Ok(()) };
    let old = &volume.spec.request;
    let new = &spec.request;
    if !new.has_source() {
        return Ok(());
    }
    if new.snapshot_id == old.snapshot_id && new.clone_id == old.clone_id {
        return Ok(());
    }
    let message = format!(
        "volume {key} already exists, and snapshot_id and clone_id fill only a new one; give the new volume another ID"
    );
    Err(Error::new(ErrorKind::Conflict, message))
}

fn check_can_create(request: &RequestContext, spec: &VolumeSpec) -> Result<(), Error> {
    if request.state().plugin(&spec.plugin).is_some_and(|plugin| plugin.can(Capability::Create)) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "plugin {} cannot create or delete volumes; use `register` and `deregister`",
        spec.plugin
    )))
}

/// Each is registered as soon as it exists, so that a later failure leaves no storage unaccounted for.
pub async fn create(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let volumes = read_volumes(&request, &id, |key| format!("(the disk of {key}, not yet created)"))?;
    for (_, spec) in &volumes {
        check_can_create(&request, spec)?;
    }
    for (key, spec) in &volumes {
        check_source_is_unchanged(&request.state(), key, spec)?;
    }
    let mut index = 0;
    let mut warnings = Vec::new();
    for (done, (key, spec)) in volumes.iter().enumerate() {
        let outcome = create_one(&request, key, spec, &mut warnings).await;
        index = outcome.map_err(|error| naming_those_created(error, &volumes[..done]))?;
    }
    registration_reply(&request, &volumes, warnings, index)
}

fn naming_those_created(error: Error, created: &[(VolumeKey, Arc<VolumeSpec>)]) -> Error {
    if created.is_empty() {
        return error;
    }
    let names: Vec<String> = created.iter().map(|(key, _)| key.to_string()).collect();
    Error::new(
        error.kind(),
        format!(
            "{}; these were created before it, and stay registered: {}",
            error.operator_text(),
            names.join(", ")
        ),
    )
}

/// Has the provider create the volume, unless it is registered already, and stores it.
async fn create_one(
    request: &RequestContext,
    key: &VolumeKey,
    asked: &Arc<VolumeSpec>,
    warnings: &mut Vec<String>,
) -> Result<Index, Error> {
    let mut spec = VolumeSpec::clone(asked);
    if request.state().volume(key).is_none() {
        let (made, outcome) =
            call_controller(request, CallKind::Create, key, asked, call_deadline(request, asked)).await;
        outcome?;
        if spec.request.has_source() && !made.source_supported {
            warnings.push(format!(
                "volume {key} may be empty: the controller's agent did not check that plugin {} can fill it \
                 from snapshot_id or clone_id; look at its contents before you rely on them",
                spec.plugin
            ));
        }
        spec.external_id = made.external_id;
        spec.capacity_bytes = made.capacity_bytes;
        spec.topologies = made.topologies;
        spec.context.extend(made.context);
    }
    store_volumes(request, vec![(key.clone(), Arc::new(spec))]).await.map_err(|error| {
        let cause = error.operator_text();
        Error::new(error.kind(), format!("the provider has volume {key}, but it is not registered: {cause}"))
    })
}

pub async fn deregister(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let volume = request.query.volume_key(&id);
    let force = request.query.flag("force")?;
    let index = request
        .writer()
        .try_submit(Command::Volume(VolumeCommand::Deregister { volume: volume.clone(), force }))
        .await?
        .index;
    tracing::info!(%volume, force, "a volume was deregistered");
    written_at(index)
}

pub async fn delete(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let volume = request.query.volume_key(&id);
    let mut spec = VolumeSpec::clone(&find(&request.state(), &volume)?.spec);
    check_can_create(&request, &spec)?;
    let given = request
        .header("x-nomad-csi-secrets")
        .into_iter()
        .flat_map(|pairs| pairs.split(','))
        .filter_map(|pair| pair.split_once('='));
    spec.secrets.0.extend(given.map(|(key, value)| (key.to_owned(), value.to_owned())));
    let deadline = call_deadline(&request, &spec);
    let span = request.context().claim_rules(&spec.plugin).call_timeout;
    request
        .writer()
        .try_submit(Command::Volume(VolumeCommand::MarkDeleting { volume: volume.clone(), span: Some(span) }))
        .await?;
    let (answer, outcome) =
        call_controller(&request, CallKind::Delete, &volume, &Arc::new(spec), deadline).await;
    let next = match outcome {
        Ok(()) => Command::Volume(VolumeCommand::Deregister { volume, force: false }),
        Err(error) if answer.code.is_timeout() => return Err(error),
        Err(_) => Command::Volume(VolumeCommand::MarkDeleting { volume, span: None }),
    };
    let index = request.writer().submit(next).await?.index;
    outcome.and(written_at(index))
}
