//! Faults that affect a share of the operations for a period of time.

use std::time::Duration;

use super::world::World;

/// A time in which a share of the allocations misbehave.
#[derive(Clone, Copy, Default)]
pub struct FaultWindow {
    pub until: Duration,
    pub share: f64,
    pub delay: Duration,
}

#[derive(Default)]
pub struct FaultWindows {
    pub slow_start: FaultWindow,
    pub unhealthy_start: FaultWindow,
    pub slow_stop: FaultWindow,
    pub slow_storage: FaultWindow,
    pub failing_storage: FaultWindow,
    pub late_storage: FaultWindow,
    pub uncertain_attach: FaultWindow,
    pub late_reports: FaultWindow,
    pub closed_gate: FaultWindow,
    pub failing_hooks: FaultWindow,
    pub hanging_hooks: FaultWindow,
    pub failing_webhook: FaultWindow,
}

impl World {
    fn delay_from(&self, window: FaultWindow) -> Option<Duration> {
        if self.now() >= window.until {
            return None;
        }
        if !self.chance(window.share) {
            return None;
        }
        Some(self.jitter(window.delay))
    }

    pub fn start_delay(&self) -> Duration {
        self.delay_from(self.fault_windows.borrow().slow_start).unwrap_or_default()
    }

    pub fn stop_delay(&self) -> Duration {
        self.delay_from(self.fault_windows.borrow().slow_stop).unwrap_or_default()
    }

    pub fn storage_delay(&self) -> Duration {
        self.delay_from(self.fault_windows.borrow().slow_storage).unwrap_or_default()
    }

    pub fn storage_fails(&self) -> bool {
        self.delay_from(self.fault_windows.borrow().failing_storage).is_some()
    }

    /// How long after its timeout a call has its effect, if it is such a one.
    pub fn storage_lateness(&self) -> Option<Duration> {
        self.delay_from(self.fault_windows.borrow().late_storage)
    }

    /// How long after its failure an attach has its effect, if it is such a one.
    pub fn uncertain_attach_delay(&self) -> Option<Duration> {
        self.delay_from(self.fault_windows.borrow().uncertain_attach)
    }

    /// How long the network holds a report back, if it does.
    pub fn report_delay(&self) -> Option<Duration> {
        self.delay_from(self.fault_windows.borrow().late_reports)
    }

    pub fn is_gate_closed(&self) -> bool {
        self.delay_from(self.fault_windows.borrow().closed_gate).is_some()
    }

    pub fn hook_fails(&self) -> bool {
        self.delay_from(self.fault_windows.borrow().failing_hooks).is_some()
    }

    pub fn hook_hangs(&self) -> bool {
        self.delay_from(self.fault_windows.borrow().hanging_hooks).is_some()
    }

    pub fn webhook_fails(&self) -> bool {
        self.delay_from(self.fault_windows.borrow().failing_webhook).is_some()
    }

    pub fn starts_unhealthy(&self) -> bool {
        self.delay_from(self.fault_windows.borrow().unhealthy_start).is_some()
    }
}
