//! The capabilities of a namespace rule. They are those of Nomad 1.11, so that its policies load as they are.

/// What `policy = "read"` grants.
pub const READ: &[&str] = &[
    "csi-list-volume",
    "csi-read-volume",
    "host-volume-read",
    "list-jobs",
    "list-scaling-policies",
    "parse-job",
    "read-job",
    "read-job-scaling",
    "read-scaling-policy",
];

/// What `policy = "write"` adds to that.
pub const WRITE: &[&str] = &[
    "alloc-exec",
    "alloc-lifecycle",
    "csi-mount-volume",
    "csi-write-volume",
    "dispatch-job",
    "host-volume-create",
    "read-fs",
    "read-logs",
    "scale-job",
    "submit-job",
    "submit-recommendation",
];

/// What `policy = "scale"` grants.
pub const SCALE: &[&str] = &[
    "list-scaling-policies",
    "read-job",
    "read-job-scaling",
    "read-scaling-policy",
    "scale-job",
    "submit-recommendation",
];

/// What release 0.2.0 stores for `policy = "scale"`.
pub const SCALE_IN_0_2: &[&str] =
    &["list-scaling-policies", "read-job-scaling", "read-scaling-policy", "scale-job"];

/// These are held only where a rule names them.
const BY_NAME_ONLY: &[&str] = &[
    "alloc-node-exec",
    "cancel-deployment",
    "csi-register-plugin",
    "delete-service-registration",
    "deregister-job",
    "evaluate-job",
    "fail-deployment",
    "force-periodic-job",
    "gc-allocation",
    "host-volume-delete",
    "host-volume-register",
    "host-volume-write",
    "pause-allocation",
    "pause-deployment",
    "plan-job",
    "promote-deployment",
    "purge-job",
    "register-job",
    "revert-job",
    "sentinel-override",
    "set-alloc-health-deployment",
    "stable-job",
    "tag-job-version",
    "unblock-deployment",
];

pub fn all() -> Vec<&'static str> {
    [READ, WRITE, BY_NAME_ONLY].concat()
}
