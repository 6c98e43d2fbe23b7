//! Warnings about volumes whose protection from a second writer is weaker than it looks.

use unmoor_actors::{DetachFencing, EngineContext, maps_block_devices};
use unmoor_state::{
    model::{Area, AttachmentMode, Capability, Group, JobKey, JobSpec, Level, Plugin, State, VolumeRequest},
    volume::Release,
};

use crate::{
    server::{access::READ_JOB, request::RequestContext},
    wire::finding::{Finding, Severity},
};

/// The warnings for `unmoor status`, as far as the caller may see them.
pub fn findings(request: &RequestContext, state: &State) -> Vec<Finding> {
    let mut findings = Vec::new();
    if request.access.caller.has_level(Area::Plugin, Level::Read) {
        for text in state.plugins().filter_map(|plugin| plugin_warning(request.context(), plugin)) {
            findings.push(Finding::new(Severity::Warning, "detach-unverified", text));
        }
    }
    let visible =
        state.known_jobs().filter(|key| request.access.caller.has_capability(&key.namespace, READ_JOB));
    for job in visible.filter_map(|key| state.job(key)).filter(|job| !job.stopped) {
        for text in job_warnings(request.context(), state, &job.key, &job.spec) {
            findings.push(Finding::new(Severity::Warning, "self-fence-only", text));
        }
    }
    findings
}

/// Warns of a plugin whose detach is trusted as a fence although nobody has said that it is one.
pub fn plugin_warning(context: &EngineContext, plugin: &Plugin) -> Option<String> {
    if !plugin.can(Capability::Attach) {
        return None;
    }
    if context.detach_fencing(&plugin.id) != DetachFencing::Unverified {
        return None;
    }
    Some(format!(
        "plugin {id} has the driver {driver:?}, which unmoor does not know, and its detach is trusted to cut \
         a running node off; if it does not, a lost node's volume can get two writers. Set detach_fences to \
         true or false under [volumes.plugin.{table}] in the server's configuration",
        id = plugin.id,
        driver = plugin.provider,
        table = toml_key(&plugin.id),
    ))
}

fn toml_key(name: &str) -> String {
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
    if is_bare { name.to_owned() } else { toml::Value::from(name).to_string() }
}

/// The warnings for the reply to a job's registration.
pub fn warnings_for_submitted(request: &RequestContext, key: &JobKey) -> Vec<String> {
    let state = request.state();
    state.job(key).map_or_else(Vec::new, |job| job_warnings(request.context(), &state, key, &job.spec))
}

/// Warns of each disk of the job that only `stop_on_client_after` keeps from a second writer.
fn job_warnings(context: &EngineContext, state: &State, job: &JobKey, spec: &JobSpec) -> Vec<String> {
    let mut warnings = Vec::new();
    for group in spec.groups.iter().filter(|group| group.self_fence_time().is_some()) {
        for request in &group.volumes {
            let Some(plugin) = self_fenced_plugin(context, state, job, group, request) else { continue };
            warnings.push(format!(
                "stop_on_client_after is the only fence for volume {source} of {job}.{group}, since plugin \
                 {plugin} has no detach that counts as one. That fences a network file system only: a block \
                 device stays mounted on the lost node, whose kernel can still write to it. For a block device, \
                 remove stop_on_client_after, and run `unmoor fence` once a lost machine is off",
                source = request.source,
                group = group.name,
                plugin = plugin.id,
            ));
        }
    }
    warnings
}

/// The plugin of the first volume of the request that may be a disk and has no other fence.
fn self_fenced_plugin<'s>(
    context: &EngineContext,
    state: &'s State,
    job: &JobKey,
    group: &Group,
    request: &VolumeRequest,
) -> Option<&'s Plugin> {
    let is_only_writer = !request.read_only && request.is_exclusive();
    if !is_only_writer {
        return None;
    }
    let volume_count = if request.per_alloc { group.count } else { 1 };
    (0..volume_count)
        .filter_map(|index| state.volume(&request.key(&job.namespace, index)))
        .filter_map(|volume| state.plugin(&volume.spec.plugin))
        .map(|plugin| &**plugin)
        .find(|plugin| is_self_fenced_disk(context, plugin, request))
}

fn is_self_fenced_disk(context: &EngineContext, plugin: &Plugin, request: &VolumeRequest) -> bool {
    let rules = context.claim_rules(&plugin.id);
    // Under `manual`, the countdown frees nothing.
    if rules.release == Release::Manual {
        return false;
    }
    if plugin.can(Capability::Attach) {
        return !rules.detach_fences;
    }
    request.modes.medium == AttachmentMode::BlockDevice || maps_block_devices(&plugin.provider)
}
