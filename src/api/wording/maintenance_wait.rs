//! The sentence for each wait of a node for its maintenance or its fence.

use unmoor_state::{
    explain::NodeWaiting,
    model::{Failing, MaintenanceWait},
};

use super::Wording;

impl Wording<'_> {
    pub(crate) fn maintenance_wait(self, waiting: &NodeWaiting) -> String {
        let fleet = waiting.fleet_drain.map(|id| id.short()).unwrap_or_default();
        let by_hand = self.fence_if_off(waiting.node.id);
        match &waiting.wait {
            MaintenanceWait::Turn => format!("it waits for its turn in fleet drain {fleet}"),
            MaintenanceWait::Paused { why } => format!("fleet drain {fleet} is paused: {why}"),
            MaintenanceWait::Undefined { section, name } => format!(
                "fleet drain {fleet} needs [{section}.{name}], which the configuration of the process that leads lacks; \
                 run a server that has it, or cancel the fleet drain"
            ),
            MaintenanceWait::WindowClosed { window, opens_at } => {
                format!("window {window} is closed until {}", self.time(*opens_at))
            }
            MaintenanceWait::RuleLimit { limit } => {
                format!("the rules have as many nodes out as `maintenance.max_nodes` allows ({limit})")
            }
            MaintenanceWait::GateRunning { gate } => format!("gate {gate} is being run"),
            MaintenanceWait::GateClosed { gate, failing } => {
                format!("gate {gate} is closed: {}", failures(failing))
            }
            MaintenanceWait::HookRunning { hook } => format!("hook {hook} is being run"),
            MaintenanceWait::Reboot => {
                let skip = format!("run `unmoor fleet resume {fleet} --skip-failed`");
                let skip = self.audience.pick(&*skip, "call `Engine::resume_fleet_drain_skipping_failed`");
                format!(
                    "its step is done, and it has not reported a new boot; if it is not going to reboot, {skip}"
                )
            }
            MaintenanceWait::Return => {
                format!(
                    "its step is done, and it has not come back; if it is gone for good, {}",
                    self.fence(waiting.node.id)
                )
            }
            MaintenanceWait::Soak { until } => {
                format!("it is back in service, and soaks until {}", self.time(*until))
            }
            MaintenanceWait::RuleBusy { rule } => {
                format!(
                    "it matches rule {rule}, which waits until its fleet drain {fleet} has ended or is resumed"
                )
            }
            MaintenanceWait::RuleCooldown { rule, until } => {
                format!("it matches rule {rule} again, whose cooldown lasts until {}", self.time(*until))
            }
            MaintenanceWait::RuleStillMatches { rule } => format!(
                "it has matched rule {rule} ever since the rule's hook ran, and is not taken again until it has stopped \
                 matching; find out why the hook did not clear the label"
            ),
            MaintenanceWait::FenceDelay { until } => {
                format!("it is fenced at {}, unless it comes back or others go silent too", self.time(*until))
            }
            MaintenanceWait::FenceBrake => {
                format!("the brake holds its fence; look at the network first, or {by_hand}")
            }
            MaintenanceWait::FenceMajority { silent, heard } => format!(
                "it is not fenced while most of its datacenter is silent ({silent} silent, {heard} heard); \
                 look at the network first, or {by_hand}"
            ),
            MaintenanceWait::FenceInStep => {
                format!("it is not fenced during its fleet drain's step; {by_hand}")
            }
            MaintenanceWait::FenceLimit { limit, until } => format!(
                "its fence waits until {}, since `fencing.max_per_hour` ({limit}) is reached; {by_hand}",
                self.time(*until)
            ),
            MaintenanceWait::FenceRunning { hook } => format!("hook {hook} is powering it off"),
            MaintenanceWait::FenceFailed { hook, failing } => {
                format!("hook {hook} cannot fence it: {}; {by_hand}", failures(failing))
            }
        }
    }
}

fn failures(Failing { why, count, .. }: &Failing) -> String {
    if *count == 1 { why.clone() } else { format!("{why} ({count} failures in a row)") }
}
