//! `/v1/jobs` and `/v1/job/{id}`.

use std::sync::Arc;

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_actors::SubmitError;
use unmoor_state::{
    command::Command,
    model::{Index, Job, JobKey, Outcome, Refusal, State, Topic},
    scheduler::JobCommand,
};

use super::table::PLUGIN_READ;
use crate::{
    api::{Error, ErrorKind},
    server::{
        access::{MOUNT_VOLUME, Permission},
        listing::listing,
        reply::{ApiResult, json},
        request::{AnyRegion, ByName, RequestContext},
    },
    wire::nomad::{self, Fields, JobRequest},
};

pub fn find<'s>(state: &'s State, key: &JobKey) -> Result<&'s Arc<Job>, Error> {
    state.job(key).ok_or_else(|| Error::refused(Refusal::NoSuchJob(key.clone())))
}

/// Accepts a purged job too, while its history is kept.
fn check_ever_registered(state: &State, key: &JobKey) -> Result<(), Error> {
    if state.job_history(key).next().is_none() {
        find(state, key)?;
    }
    Ok(())
}

/// The versions since the job was last purged, newest first.
fn history<'s>(state: &'s State, job: &'s Job) -> impl Iterator<Item = &'s Arc<Job>> {
    state.job_history(&job.key).take_while(|older| older.create_index == job.create_index)
}

async fn read(request: &RequestContext, id: &str) -> Result<(Arc<State>, Index, JobKey), Error> {
    let key = request.query.job_key(id);
    request.blocking().read(Topic::Job(key.clone())).await.map(|(state, index)| (state, index, key))
}

fn write_reply(request: &RequestContext, key: &JobKey, outcome: &Outcome, warnings: &[String]) -> ApiResult {
    let revision = request.state().job(key).map_or(outcome.index, |job| job.revision);
    let body = json!({
        "EvalID": outcome.evals.first(),
        "EvalCreateIndex": outcome.index,
        "JobModifyIndex": revision,
        "Index": outcome.index,
        "Warnings": warnings.join("\n"),
    });
    json(body, outcome.index)
}

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Jobs).await?;
    let query = &request.query;
    let first = JobKey::new(query.first_namespace(), query.prefix());
    let matches = |job: &&Arc<Job>| {
        request.lists_namespace(&job.key.namespace) && job.key.id.starts_with(query.prefix())
    };
    // Within one namespace, the jobs that match lie next to each other.
    let jobs =
        state.jobs(first..).take_while(|job| query.is_for_all_namespaces() || matches(job)).filter(matches);
    let with_meta = request.query.optional_flag("meta")?.unwrap_or(true);
    let show = move |state: &State, job: &Job| {
        let mut stub = nomad::job_stub(state, job);
        if !with_meta {
            stub["Meta"] = Value::Null;
        }
        stub
    };
    request.query.page(
        &state,
        index,
        jobs,
        |job| ByName { namespace: job.key.namespace.clone(), id: job.key.id.clone() },
        show,
    )
}

pub async fn register(request: RequestContext) -> ApiResult {
    submit(&request, None).await
}

pub async fn update(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    submit(&request, Some(&id)).await
}

async fn submit(request: &RequestContext, path_id: Option<&str>) -> ApiResult {
    let JobRequest { submission, warnings, .. } =
        nomad::read_job(request.body.json()?, request.query.text("namespace"), &request.state())
            .map_err(|problems| Error::invalid(problems.join("; ")))?;
    let key = submission.job.clone();
    request.access.require(&key.namespace)?;
    if submission.spec.uses_volumes() {
        request.access.caller.check(
            Permission::Both(&Permission::InQueryNamespace(MOUNT_VOLUME), &PLUGIN_READ),
            &key.namespace,
        )?;
    }
    if submission.spec.plugins().next().is_some() {
        request.access.caller.require_capability(&key.namespace, &["csi-register-plugin"])?;
    }
    if path_id.is_some_and(|id| *id != *key.id) {
        return Err(Error::invalid(format!("the job's ID is {:?}, but the path names another", key.id)));
    }
    let outcome =
        request.context().store.try_submit(JobCommand::Register(submission)).await.map_err(|error| {
            match error {
                // The CLI knows a `-check-index` conflict by these words.
                SubmitError::Refused(Refusal::WrongRevision { expected, .. }) => {
                    Error::new(ErrorKind::Conflict, format!("Enforcing job modify index {expected}: {error}"))
                }
                other => Error::unsubmitted(other),
            }
        })?;
    let warnings = [warnings, super::fencing::warnings_for_submitted(request, &key)].concat();
    write_reply(request, &key, &outcome, &warnings)
}

/// Mistakes go into a 200: after any other status the CLI validates by Nomad's rules instead.
pub async fn validate(AnyRegion(request): AnyRegion) -> ApiResult {
    let state = request.state();
    let mut problems = Vec::new();
    let mut warnings = Vec::new();
    if let Err(error) = request.query.check_region() {
        problems.push(error.to_string());
    }
    match nomad::read_job(request.body.json()?, request.query.text("namespace"), &state) {
        Ok(JobRequest { mut submission, own_namespace, warnings: found }) => {
            // `nomad job run` sends a job to the namespace that its file names, whatever `-namespace` says.
            if let Some(namespace) = own_namespace {
                submission.job.namespace = namespace.into();
            }
            request.access.require(&submission.job.namespace)?;
            warnings = found;
            if let Err(error) = request.writer().dry_run(&Command::Job(JobCommand::Register(submission))) {
                problems.push(error.operator_text().into());
            }
        }
        Err(found) => problems.extend(found),
    }
    let body = json!({
        "DriverConfigValidated": true,
        "Error": crate::text::printable(&problems.join("\n")),
        "ValidationErrors": problems,
        "Warnings": warnings.join("\n"),
    });
    json(body, state.index())
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index, key) = read(&request, &id).await?;
    json(nomad::job(&state, find(&state, &key)?), index)
}

pub async fn stop(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let key = request.query.job_key(&id);
    let purge = request.query.flag("purge")?;
    let skip_shutdown_delay = request.query.flag("no_shutdown_delay")?;
    if purge {
        request.access.caller.require_capability(&key.namespace, &["submit-job", "purge-job"])?;
    }
    let outcome = request
        .writer()
        .try_submit(Command::Job(JobCommand::Stop { job: key.clone(), purge, skip_shutdown_delay }))
        .await?;
    write_reply(&request, &key, &outcome, &[])
}

pub async fn evaluate(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let force_reschedule = Fields::read(request.body.json()?, |body| {
        body.ignore(&["JobID", "Region", "Namespace", "SecretID"]);
        body.object("EvalOptions").and_then(|mut options| options.flag("ForceReschedule")).unwrap_or(false)
    })?;
    let key = request.query.job_key(&id);
    let outcome = request
        .writer()
        .try_submit(Command::Job(JobCommand::Evaluate { job: key.clone(), force_reschedule }))
        .await?;
    write_reply(&request, &key, &outcome, &[])
}

/// Like its evaluations, a job's allocations can still be listed after it is purged.
pub async fn allocations(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index, key) = read(&request, &id).await?;
    check_ever_registered(&state, &key)?;
    let since =
        if request.query.flag("all")? { 0 } else { state.job(&key).map_or(0, |job| job.create_index) };
    let mut allocs: Vec<_> = state.allocs_of(&key).filter(|alloc| alloc.revision >= since).collect();
    allocs.sort_by_key(|alloc| std::cmp::Reverse(alloc.create_index));
    listing(&state, index, allocs, nomad::alloc_stub)
}

pub async fn evaluations(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index, key) = read(&request, &id).await?;
    check_ever_registered(&state, &key)?;
    listing(&state, index, state.evals_of(&key), nomad::eval)
}

pub async fn summary(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index, key) = read(&request, &id).await?;
    json(nomad::job_summary(&state, find(&state, &key)?), index)
}

pub async fn versions(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index, key) = read(&request, &id).await?;
    if request.query.flag("diffs")? {
        return Err(Error::invalid("`diffs` is not supported; compare the versions' JSON instead"));
    }
    let versions: Vec<Value> =
        history(&state, find(&state, &key)?).map(|job| nomad::job(&state, job)).collect();
    json(json!({ "Versions": versions, "Diffs": null }), index)
}

pub async fn submission(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index, key) = read(&request, &id).await?;
    let current = find(&state, &key)?;
    let version = request.query.parsed("version", "a whole number")?.unwrap_or(current.version);
    let source =
        history(&state, current).find(|job| job.version == version).and_then(|job| job.source.as_ref());
    let source = source.ok_or_else(|| {
        Error::not_found(format!("job source not found: version {version} of {key} has none"))
    })?;
    let body = json!({
        "Source": source.text,
        "Format": source.format,
        "Variables": source.variables,
        "VariableFlags": source.variable_flags,
    });
    json(body, index)
}
