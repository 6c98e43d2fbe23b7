//! Follows a fleet drain, and runs the operator's step for each node that it has emptied.
//!
//! The server never runs that command. It only keeps which node is at which step, so that none is run twice.

use std::{cell::Cell, collections::BTreeMap};

use reqwest::{Method, StatusCode};
use serde::de::IgnoredAny;
use serde_json::json;

use super::retry::send_with_retry;
use super::{
    output::eprint,
    progress::ProgressDisplay,
    signals::stop_signal,
    step::{StepArgs, StepProcess},
};
use crate::{
    api::{DrainState, FleetDrain, FleetStatus, NodeDrain, Step},
    client::{Client, ClientError},
};

/// How often progress is read while the fleet drain itself does not change.
const POLL_WAIT: &str = "200ms";

struct RunningStep {
    node_name: String,
    process: StepProcess,
}

pub struct FleetRunner<'a> {
    client: &'a Client,
    id: &'a str,
    step: &'a StepArgs,
    display: ProgressDisplay,
    /// By node ID.
    running: BTreeMap<String, RunningStep>,
    /// Tells our steps from those of another command. Never 0.
    runner: u64,
}

/// The waits of the nodes that are out are shown with those nodes.
fn wait_of_next_node(fleet: &FleetDrain) -> Option<String> {
    let reason = fleet.reason.as_ref()?;
    let is_of_next_node = fleet.out.iter().all(|node| node.id != reason.id);
    (is_of_next_node && reason.code != "fleet-turn").then(|| format!("{}: {}", reason.name, reason.text))
}

impl<'a> FleetRunner<'a> {
    pub fn new(client: &'a Client, id: &'a str, step: &'a StepArgs, display: ProgressDisplay) -> Self {
        Self { client, id, step, display, running: BTreeMap::new(), runner: fastrand::u64(1..) }
    }

    /// Returns `None` if interrupted. The first signal waits for running steps; the second does not.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> anyhow::Result<Option<FleetDrain>> {
        let is_stopping = Cell::new(false);
        let has_steps = self.step.exec.is_some();
        let signals = async {
            stop.await;
            if has_steps {
                let again = stop_signal()?;
                is_stopping.set(true);
                again.await;
                eprint(
                    "\nRunning steps continue, but their results will not be reported. Add --repeat-steps when you resume.",
                );
            }
            anyhow::Ok(None)
        };
        tokio::select! {
            outcome = self.follow(&is_stopping) => Ok(outcome?),
            stopped = signals => stopped,
        }
    }

    async fn follow(&mut self, is_stopping: &Cell<bool>) -> Result<Option<FleetDrain>, ClientError> {
        let mut index = 0;
        let mut has_announced_wait = false;
        let mut had_foreign_step = false;
        let mut shown_wait = None;
        loop {
            self.report_steps().await?;
            let (fleet, next_index) = self.poll(index).await?;
            index = next_index;
            self.display.retain(&fleet.out);
            self.display.set_total(fleet.done, fleet.nodes);
            let wait = wait_of_next_node(&fleet);
            if let Some(text) = &wait
                && wait != shown_wait
            {
                self.display.log(text);
            }
            shown_wait = wait;

            let has_foreign_step = self.step.exec.is_some() && fleet.steps > self.running.len();
            if has_foreign_step && !had_foreign_step {
                self.display.log(
                    "another command has begun a step; if that command is gone, resume with --repeat-steps",
                );
            }
            had_foreign_step = has_foreign_step;

            let runs_steps = self.step.exec.is_some() && fleet.status == FleetStatus::Running;
            for node in &fleet.out {
                self.display.show(node);
                if runs_steps && node.state == DrainState::Drained && !is_stopping.get() {
                    self.begin_step(node).await?;
                }
            }

            if self.running.is_empty() {
                if fleet.status != FleetStatus::Running {
                    return Ok(Some(fleet));
                }
                if is_stopping.get() {
                    return Ok(None);
                }
            } else if is_stopping.get() && !has_announced_wait {
                has_announced_wait = true;
                self.display.log("waiting for the steps that are running; press Ctrl-C again to exit now");
            }
        }
    }

    async fn poll(&self, index: u64) -> Result<(FleetDrain, u64), ClientError> {
        let query = [("index", index.to_string()), ("wait", POLL_WAIT.to_owned())];
        let request = || self.client.request(Method::GET, &["unmoor", "fleet", self.id]).query(&query);
        send_with_retry(self.client, &self.display, request).await
    }

    /// Returns whether the server accepted the status. If not, another command owns the step.
    async fn send_step(&self, node: &str, step: &Step) -> Result<bool, ClientError> {
        let request = || {
            self.client
                .request(Method::PUT, &["unmoor", "fleet", self.id, "step", node])
                .json(&json!({ "Step": step, "Runner": self.runner }))
        };
        match send_with_retry::<IgnoredAny>(self.client, &self.display, request).await {
            Err(error) if error.status() == Some(StatusCode::CONFLICT) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    async fn begin_step(&mut self, node: &NodeDrain) -> Result<(), ClientError> {
        if self.running.contains_key(&node.id) {
            return Ok(());
        }
        let is_ours = self.send_step(&node.id, &Step::Begun).await?;
        if !is_ours {
            return Ok(());
        }
        match StepProcess::start(self.step, self.id, node) {
            Ok(process) => {
                self.running.insert(node.id.clone(), RunningStep { node_name: node.name.clone(), process });
                Ok(())
            }
            Err(error) => {
                let result = Step::Failed(format!("its step could not be started: {error}"));
                self.report_result(&node.id, &node.name, result).await
            }
        }
    }

    async fn report_steps(&mut self) -> Result<(), ClientError> {
        for (id, mut step) in std::mem::take(&mut self.running) {
            if let Some(result) = step.process.result() {
                self.log_output(&step.node_name, &step.process.final_output());
                self.report_result(&id, &step.node_name, result).await?;
            } else {
                self.log_output(&step.node_name, &step.process.new_output());
                self.running.insert(id, step);
            }
        }
        Ok(())
    }

    fn log_output(&self, node_name: &str, output: &str) {
        for line in output.lines() {
            self.display.log(&format!("{node_name} | {line}"));
        }
    }

    async fn report_result(&self, node_id: &str, node_name: &str, result: Step) -> Result<(), ClientError> {
        let what = if let Step::Failed(why) = &result { why } else { "its step is done" };
        self.display.log(&format!("{node_name}: {what}"));
        self.send_step(node_id, &result).await.map(drop)
    }
}
