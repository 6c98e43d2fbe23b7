//! The parts of Nomad's API that unmoor lacks: what each is called, and what to do without it.

use crate::{api::Error, text::clipped};

const NO_POOLS: &str =
    "node pools are not supported; set a node's class or meta, and give the job a `constraint`";
const NO_PERIODIC: &str = "periodic jobs are not supported; start a batch job from cron or a systemd timer";
const NO_DISPATCH: &str =
    "parameterized jobs and `job dispatch` are not supported; run a batch job with `nomad job run -var`";
const NO_SCALING: &str =
    "`job scale` and scaling policies are not supported; change the group's `count`, and run the job again";
const NO_HOST_VOLUMES: &str = "host volumes are not supported; use a volume with type = \"csi\"";
const NO_EXEC: &str = "`alloc exec` and job actions are not supported; run the command on the node itself";
const NO_USAGE: &str = "unmoor's server keeps no usage figures of nodes or allocations";
const NO_SERVICES: &str =
    "services and their checks are not supported; for readiness, set the group's meta `unmoor.probe`";
const NO_VARIABLES: &str = "variables are not supported; give a task its values in `env`";
const NO_LOGIN: &str =
    "roles, auth methods and logins are not supported; use `nomad acl token create -policy`";
const NO_QUOTAS: &str = "quotas are not supported";
const NO_GOSSIP: &str = "servers do not join or leave by command; they find each other in etcd";

/// Each path is under `/v1/`, and covers all paths below it. `*` is any one segment. The first match counts.
#[rustfmt::skip]
const PATHS: &[(&str, &str)] = &[
    ("node/pools", NO_POOLS),
    ("node/pool", NO_POOLS),
    ("client/metadata", "`node meta` is not supported; set `meta` in the agent's file, and read it with `nomad node status -verbose`"),
    ("client/allocation/*/restart", "`alloc restart` and a `job restart` in place are not supported; `nomad alloc stop` replaces an allocation"),
    ("client/allocation/*/signal", "`alloc signal` is not supported; signal the process on its node"),
    ("client/allocation/*/exec", NO_EXEC),
    ("client/allocation/*/pause", "`alloc pause` and task schedules are not supported"),
    ("client/allocation/*/checks", NO_SERVICES),
    ("client/allocation/*/stats", NO_USAGE),
    ("client/stats", NO_USAGE),
    ("client/fs", "`alloc logs` and `alloc fs` are not supported; read the files in the agent's data directory"),
    ("client/identity", "node identities are not supported; a node has a secret of its own"),
    ("client", "requests that the server would pass on to a node are not supported"),
    ("job/*/dispatch", NO_DISPATCH),
    ("job/*/periodic", NO_PERIODIC),
    ("job/*/scale", NO_SCALING),
    ("scaling", NO_SCALING),
    ("job/*/plan", "`job plan` is not supported; `nomad job validate` checks a job without running it"),
    ("job/*/revert", "`job revert` is not supported; run the output of `nomad job inspect -version N` with `nomad job run -json`"),
    ("job/*/stable", "marking a version as stable is not supported; a deployment that succeeds does that"),
    ("job/*/versions/*/tag", "`job tag` is not supported; keep a version's name in the job's `meta`"),
    ("job/*/action", NO_EXEC),
    ("job/*/actions", NO_EXEC),
    ("job/*/services", NO_SERVICES),
    ("jobs/parse", "parsing HCL on the server is not supported; `nomad job run -output` turns a job file into JSON"),
    ("allocation/*/services", NO_SERVICES),
    ("allocation/*/checks", NO_SERVICES),
    ("services", NO_SERVICES),
    ("service", NO_SERVICES),
    ("deployment/promote", "canaries are not supported, so there is nothing to promote"),
    ("deployment/pause", "pausing a deployment is not supported; `nomad deployment fail` stops one"),
    ("deployment/unblock", "multi-region deployments are not supported, so none is ever blocked"),
    ("deployment/allocation-health", "setting an allocation's health by hand is not supported"),
    ("evaluations", "counting or deleting evaluations is not supported; `nomad system gc` removes those that have ended"),
    ("volume/host", NO_HOST_VOLUMES),
    ("volumes/claim", NO_HOST_VOLUMES),
    ("volumes/claims", NO_HOST_VOLUMES),
    ("volumes/snapshot", "volume snapshots are not supported; use the storage provider's own tools"),
    ("volumes/external", "listing the provider's volumes is not supported; `nomad volume status` lists the registered ones"),
    ("vars", NO_VARIABLES),
    ("var", NO_VARIABLES),
    ("search", "search is not supported; use `nomad job status`, `node status` or `alloc status`"),
    ("acl/roles", NO_LOGIN),
    ("acl/role", NO_LOGIN),
    ("acl/auth-methods", NO_LOGIN),
    ("acl/auth-method", NO_LOGIN),
    ("acl/binding-rules", NO_LOGIN),
    ("acl/binding-rule", NO_LOGIN),
    ("acl/login", NO_LOGIN),
    ("acl/oidc", NO_LOGIN),
    ("acl/identity", "introduction tokens are not supported; use `nomad acl token create -type=node`"),
    ("quotas", NO_QUOTAS),
    ("quota", NO_QUOTAS),
    ("sentinel", "Sentinel policies are not supported"),
    ("regions", "regions are not supported; the only one is \"global\""),
    ("operator/snapshot", "Nomad's snapshots are not supported; use `unmoor snapshot`"),
    ("operator/raft", "Raft is not supported; `nomad server members` lists the servers"),
    ("operator/scheduler", "the scheduler's settings, and `eval delete`, which reads them, are not supported; `nomad system gc` removes evaluations that have ended"),
    ("operator", "`nomad operator` is not supported; settings are in the server's file"),
    ("system/reconcile", "`system reconcile` is not supported, since job summaries are never stored"),
    ("agent/join", NO_GOSSIP),
    ("agent/force-leave", NO_GOSSIP),
    ("agent/monitor", "`nomad monitor` is not supported; read the server's log"),
    ("agent/self", "`agent-info` and `-self` are not supported; name the node, or run `unmoor status`"),
];

fn covers(pattern: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    pattern.split('/').all(|wanted| segments.next().is_some_and(|segment| wanted == "*" || wanted == segment))
}

/// The 404 for a path that belongs to one of those parts.
pub fn feature_at(path: &str) -> Option<Error> {
    let path = path.strip_prefix("/v1/")?;
    PATHS.iter().find(|(pattern, _)| covers(pattern, path)).map(|(_, message)| Error::not_found(*message))
}

/// The 404 for any path that has no route.
pub fn path(path: &str) -> Error {
    feature_at(path)
        .unwrap_or_else(|| Error::not_found(format!("unmoor does not serve {}", clipped(path, 256))))
}

/// The 400 for a `filter`. Some commands of the CLI send one that the user never typed.
pub fn filter(expression: &str) -> Error {
    if expression.contains("ParameterizedJob is not nil") {
        return Error::invalid(NO_DISPATCH);
    }
    if expression.contains("Periodic is not nil") {
        return Error::invalid(NO_PERIODIC);
    }
    Error::invalid("`filter` is not supported; use `prefix`, or filter the JSON yourself")
}
