//! Makes a task's directories, environment and command line.

use std::{cell::RefCell, collections::BTreeSet, fs, io, os::unix::fs::symlink, path::Path};

use unmoor_state::model::{AllocId, Labels, VolumeMount};

use super::keeper_files::{KillPolicy, LaunchSpec, Owner, SelfFence};
use crate::{
    agent::{
        context::Context,
        local_state::{desired::DesiredAlloc, layout::Digest},
        os::file_limit,
    },
    config::files::create_private_dir,
    wire::protocol::TaskSpec,
};

/// The longest path that a Unix socket can have.
const SOCKET_PATH_BYTES: usize = 107;

pub fn kill_policy(task: &TaskSpec) -> KillPolicy {
    KillPolicy { signal: task.kill_signal.clone(), timeout: task.kill_timeout.get() }
}

/// Replaces each `${name}` that has a value. Others stay, since they may be meant for a shell.
fn interpolate(text: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    let mut parts = text.split("${");
    let mut done = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_once('}').and_then(|(name, rest)| Some((value_of(name)?, rest))) {
            Some((value, rest)) => done.extend([&value, rest]),
            None => done.extend(["${", part]),
        }
    }
    done
}

/// The references to the node that it has no value for. No shell could fill these in either.
pub fn unresolved_references(context: &Context, task: &TaskSpec) -> BTreeSet<String> {
    let unresolved = RefCell::new(BTreeSet::new());
    let texts = [&task.command].into_iter().chain(&task.args).chain(&task.work_dir);
    for text in texts.chain(task.env.values()).chain(task.meta.values()) {
        interpolate(text, |name| {
            let is_about_node = matches!(name.split_once('.'), Some(("attr" | "meta" | "node", _)));
            if is_about_node && context.node_variable(name).is_none() {
                unresolved.borrow_mut().insert(format!("${{{name}}}"));
            }
            None
        });
    }
    unresolved.into_inner()
}

fn standard_env(
    context: &Context,
    alloc: AllocId,
    desired: &DesiredAlloc,
    task: &TaskSpec,
    dir: &Path,
) -> Labels {
    let spec = &desired.spec;
    let path = |path: &Path| path.to_string_lossy().into_owned();
    let fixed = [
        ("ALLOC_ID", alloc.to_string()),
        ("SHORT_ALLOC_ID", alloc.short()),
        ("ALLOC_NAME", spec.name.clone()),
        ("ALLOC_INDEX", spec.index.to_string()),
        ("ALLOC_DIR", path(&dir.join("alloc"))),
        ("TASK_DIR", path(&dir.join(&task.name).join("local"))),
        ("SECRETS_DIR", path(&dir.join(&task.name).join("secrets"))),
        ("TASK_NAME", task.name.clone()),
        ("GROUP_NAME", spec.task_group.clone()),
        ("JOB_ID", desired.job_id.clone()),
        ("JOB_NAME", spec.job_name.clone()),
        ("NAMESPACE", spec.namespace.clone()),
        ("DC", context.profile.datacenter.to_string()),
        ("REGION", "global".into()),
        ("CPU_LIMIT", task.cpu.to_string()),
        ("MEMORY_LIMIT", task.memory_mb.to_string()),
    ];
    let meta = task.meta.iter().flat_map(|(key, value)| {
        let key = key.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "_");
        let value = interpolate(value, |name| context.node_variable(name));
        [key.to_uppercase(), key].map(|key| (format!("NOMAD_META_{key}"), value.clone()))
    });
    fixed.into_iter().map(|(key, value)| (format!("NOMAD_{key}"), value)).chain(meta).collect()
}

/// What `${name}` stands for in a task with this environment.
pub fn value_of(context: &Context, env: &Labels, name: &str) -> Option<String> {
    env.get(name).cloned().or_else(|| context.node_variable(name))
}

/// Adds the task's `env`, which may refer to the standard variables but not replace them.
fn with_own_env(context: &Context, task: &TaskSpec, standard: Labels) -> Labels {
    let fill = |text: &str| interpolate(text, |name| value_of(context, &standard, name));
    let mut env: Labels = task.env.iter().map(|(key, value)| (key.clone(), fill(value))).collect();
    env.extend(standard);
    env
}

/// The task's environment, less the variables of its storage.
pub fn variables(context: &Context, alloc: AllocId, desired: &DesiredAlloc, task: &TaskSpec) -> Labels {
    let standard = standard_env(context, alloc, desired, task, &context.layout.alloc(alloc));
    with_own_env(context, task, standard)
}

fn ensure_symlink(source: &Path, link: &Path) -> io::Result<()> {
    if fs::read_link(link).is_ok_and(|current| current == source) {
        return Ok(());
    }
    if let Some(parent) = link.parent() {
        create_private_dir(parent)?;
    }
    symlink(source, link)
}

/// Links the task's volumes into its directory. Returns the variables that say where they and a plugin's socket are.
fn prepare_storage(
    context: &Context,
    alloc: AllocId,
    desired: &DesiredAlloc,
    task: &TaskSpec,
    task_dir: &Path,
) -> io::Result<Labels> {
    let mut env = Labels::new();
    for volume in &desired.volumes {
        let source = context.layout.mount_point(&Digest::of(&desired.spec.namespace, &volume.id), alloc);
        let name = volume.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        env.extend(
            [name.to_uppercase(), name]
                .map(|name| (format!("NOMAD_VOLUME_{name}"), source.to_string_lossy().into_owned())),
        );
        for mount in task.volume_mounts.iter().filter(|mount| mount.volume == volume.name) {
            let mut link = task_dir.to_owned();
            link.extend(VolumeMount::parts(&mount.destination).into_iter().flatten());
            ensure_symlink(&source, &link).map_err(|error| {
                io::Error::other(format!("cannot link volume {} to {}: {error}", volume.name, link.display()))
            })?;
        }
    }
    if task.plugin.is_some() {
        let socket = context.layout.plugin_socket(alloc, &task.name);
        if socket.as_os_str().len() > SOCKET_PATH_BYTES {
            return Err(io::Error::other(format!(
                "{} is too long for a socket; give the agent a shorter --data-dir",
                socket.display()
            )));
        }
        socket.parent().map_or(Ok(()), create_private_dir)?;
        // The last run's socket would keep this one from binding.
        let _ = fs::remove_file(&socket);
        env.insert("CSI_ENDPOINT".into(), format!("unix://{}", socket.display()));
    }
    Ok(env)
}

pub fn prepare(
    context: &Context,
    alloc: AllocId,
    desired: &DesiredAlloc,
    task: &TaskSpec,
) -> io::Result<LaunchSpec> {
    let dir = context.layout.alloc(alloc);
    let shared = dir.join("alloc");
    let task_dir = dir.join(&task.name);
    let dirs = ["data", "logs", "tmp"]
        .map(|name| shared.join(name))
        .into_iter()
        .chain(["local", "secrets", "tmp"].map(|name| task_dir.join(name)));
    for dir in dirs {
        create_private_dir(&dir)
            .map_err(|error| io::Error::other(format!("cannot create {}: {error}", dir.display())))?;
    }
    let fill = |text: &str, env: &Labels| interpolate(text, |name| value_of(context, env, name));
    let mut standard = standard_env(context, alloc, desired, task, &dir);
    standard.extend(prepare_storage(context, alloc, desired, task, &task_dir)?);
    let env = with_own_env(context, task, standard);
    // A command in the task's own directories comes before one on the PATH.
    let command = fill(&task.command, &env);
    let local = [task_dir.join("local").join(&command), task_dir.join(&command)]
        .into_iter()
        .find(|path| path.is_file());
    Ok(LaunchSpec {
        command: local.unwrap_or(command.into()),
        args: task.args.iter().map(|arg| fill(arg, &env)).collect(),
        owner: Some(Owner {
            node: context.id,
            identity: context.layout.identity(),
            task_dir: task_dir.clone(),
        }),
        open_files: file_limit::inherited(),
        work_dir: task.work_dir.as_ref().map_or(task_dir, |dir| fill(dir, &env).into()),
        env,
        logs: task.logs.map(|rule| (shared.join("logs").join(&task.name), rule)),
        kill: kill_policy(task),
        self_fence: desired
            .spec
            .stop_on_client_after
            .map(|after| SelfFence { lease: context.layout.lease(), after: after.get() }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_variables_are_filled_in_and_only_once() {
        let value_of = |name: &str| (name == "a").then(|| "${a}!".to_owned());
        assert_eq!(interpolate("${a} $a ${b} ${b:-${a}} ${a", value_of), "${a}! $a ${b} ${b:-${a}!} ${a");
    }
}
