//! The demo's hooks. They only take their time, and say what a real one would.

use std::sync::{Arc, Mutex, PoisonError};

use super::Speed;
use crate::{
    api::{HookCall, attach::BoxError},
    engine::Builder,
};

pub const PATCH: &str = "patch";
const POWER_OFF: &str = "power-off";

pub struct Hooks {
    speed: Speed,
    node_with_full_disk: Mutex<Option<&'static str>>,
}

impl Hooks {
    pub fn new(speed: Speed) -> Self {
        Self { speed, node_with_full_disk: Mutex::default() }
    }

    pub fn add_to(self: &Arc<Self>, builder: Builder) -> Builder {
        let for_patch = self.clone();
        let for_power = self.clone();
        builder
            .hook(PATCH, move |call| for_patch.clone().patch(call))
            .hook(POWER_OFF, move |call| for_power.clone().power_off(call))
    }

    /// The patch fails on that node from now on.
    pub fn set_full_disk(&self, node: Option<&'static str>) {
        *self.node_with_full_disk.lock().unwrap_or_else(PoisonError::into_inner) = node;
    }

    async fn patch(self: Arc<Self>, call: HookCall) -> Result<String, BoxError> {
        self.speed.wait(3).await;
        let node = &*call.node_name;
        if *self.node_with_full_disk.lock().unwrap_or_else(PoisonError::into_inner) == Some(node) {
            return Err("cannot unpack the new kernel: no space left on /boot".into());
        }
        Ok(format!("Upgrading 3 packages on {node}\nSetting up openssl\nSetting up linux-image\nDone\n"))
    }

    async fn power_off(self: Arc<Self>, call: HookCall) -> Result<String, BoxError> {
        self.speed.wait(8).await;
        Ok(format!("Asking the BMC of {} to cut the power\nSuccess: Powered OFF\n", call.node_name))
    }
}
