//! What a job file calls the fields that unmoor does not support. The CLI sends them under other names.

/// The end of a field's path in JSON, and what to do about it in the file.
#[rustfmt::skip]
const ADVICE: &[(&str, &str)] = &[
    ("Periodic", "remove the `periodic` block, and start the job from cron or a systemd timer"),
    ("ParameterizedJob", "remove the `parameterized` block, and pass values with `nomad job run -var`"),
    ("Multiregion", "remove the `multiregion` block; there is one region"),
    ("AllAtOnce", "remove `all_at_once`"),
    ("Affinities", "remove the `affinity` block, or make it a `constraint`"),
    ("Spreads", "remove the `spread` block; allocations are spread over nodes, and `distinct_property` spreads them further"),
    ("Networks", "remove the `network` block; tasks use their node's network, and choose their own ports"),
    ("Services", "remove the `service` block; there is no service discovery, and a check goes in the group's meta, as unmoor.probe"),
    ("Scaling", "remove the `scaling` block, and set `count`"),
    ("ScalingPolicies", "remove the `scaling` block, and set `resources`"),
    ("Consul", "remove the `consul` block"),
    ("Vault", "remove the `vault` block"),
    ("Secrets", "remove the `secret` block"),
    ("Templates", "remove the `template` block, and pass values in `env`"),
    ("Artifacts", "remove the `artifact` block, and put the files on the nodes"),
    ("Lifecycle", "remove the `lifecycle` block; a group's tasks start together"),
    ("DispatchPayload", "remove the `dispatch_payload` block"),
    ("Actions", "remove the `action` block"),
    ("Schedule", "remove the `schedule` block"),
    ("Identities", "remove the `identity` block"),
    ("Identity.Env", "remove the `identity` block"),
    ("Identity.File", "remove the `identity` block"),
    ("User", "remove `user`; tasks run as the agent's user"),
    ("Update.Canary", "remove `canary` from the `update` block"),
    ("Update.AutoPromote", "remove `auto_promote` from the `update` block"),
    ("EphemeralDisk.Sticky", "remove `sticky` from the `ephemeral_disk` block, and keep data on a CSI volume"),
    ("EphemeralDisk.Migrate", "remove `migrate` from the `ephemeral_disk` block, and keep data on a CSI volume"),
    ("Resources.Cores", "remove `cores` from the `resources` block, and set `cpu`"),
    ("Resources.MemoryMaxMB", "remove `memory_max` from the `resources` block; memory is counted, not enforced"),
    ("Resources.DiskMB", "remove `disk` from the `resources` block"),
    ("Resources.SecretsMB", "remove `secrets` from the `resources` block"),
    ("Resources.Devices", "remove the `device` block, and pick nodes with a `constraint`"),
    ("Resources.NUMA", "remove the `numa` block"),
    ("RenderTemplates", "remove `render_templates` from the `restart` block"),
    ("Sticky", "remove `sticky` from the `volume` block"),
    ("SELinuxLabel", "remove `selinux_label` from the `volume_mount` block"),
];

/// For a path such as `Job.TaskGroups[web].Networks`.
pub(super) fn advice_for(path: &str) -> Option<&'static str> {
    if !path.starts_with("Job.") {
        return None;
    }
    let is_named = |field: &str| path.strip_suffix(field).is_some_and(|parent| parent.ends_with('.'));
    ADVICE.iter().find(|(field, _)| is_named(field)).map(|(_, advice)| *advice)
}
