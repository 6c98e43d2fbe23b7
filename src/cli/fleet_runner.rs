//! Follows a fleet drain, and runs the operator's step for each node that it has emptied.
//!
//! The server never runs a command. It only keeps which node is at which step, so that none is run twice.

use std::{cell::Cell, collections::BTreeMap};

use reqwest::{Method, StatusCode};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    board::Board,
    output::note,
    step::{Running, StepArgs},
    stop_signal,
};
use crate::{
    api::{DrainState, FleetDrain, FleetStatus, NodeDrain, Step},
    client::{Client, ClientError},
};

/// How often progress is read while the fleet drain itself does not change.
const REFRESH: &str = "200ms";

pub struct Roller<'a> {
    client: &'a Client,
    id: &'a str,
    step: &'a StepArgs,
    board: Board,
    /// By node ID, with the node's name.
    running: BTreeMap<String, (String, Running)>,
    /// Tells our steps from those of another command. Never 0.
    runner: u64,
}

impl<'a> Roller<'a> {
    pub fn new(client: &'a Client, id: &'a str, step: &'a StepArgs, board: Board) -> Self {
        Self { client, id, step, board, running: BTreeMap::new(), runner: fastrand::u64(1..) }
    }

    /// `None` if it was stopped. The steps that run by then are waited for, unless a second signal comes.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> anyhow::Result<Option<FleetDrain>> {
        let (is_stopping, has_steps) = (Cell::new(false), self.step.exec.is_some());
        let signals = async {
            stop.await;
            if has_steps {
                let again = stop_signal()?;
                is_stopping.set(true);
                again.await;
                note("\nSteps that have begun run on, unreported. Add --repeat-steps when you resume.");
            }
            anyhow::Ok(None)
        };
        tokio::select! {
            outcome = self.follow(&is_stopping) => Ok(outcome?),
            stopped = signals => stopped,
        }
    }

    async fn follow(&mut self, is_stopping: &Cell<bool>) -> Result<Option<FleetDrain>, ClientError> {
        let (mut index, mut is_told, mut had_foreign) = (0, false, false);
        loop {
            self.report_steps().await?;
            let query = [("index", &*index.to_string()), ("wait", REFRESH)]
                .map(|(name, value)| (name, value.to_owned()));
            let request = || self.client.request(Method::GET, &["unmoor", "fleet", self.id]).query(&query);
            let (fleet, next) = self.board.insist::<FleetDrain>(self.client, request).await?;
            index = next;
            self.board.keep(&fleet.out);
            self.board.count(fleet.done, fleet.nodes);
            let has_foreign = self.step.exec.is_some() && fleet.steps > self.running.len();
            if !std::mem::replace(&mut had_foreign, has_foreign) && has_foreign {
                self.board.tell(
                    "another command has begun a step; if that command is gone, resume with --repeat-steps",
                );
            }
            for node in &fleet.out {
                self.board.show(node);
                if self.step.exec.is_some()
                    && node.state == DrainState::Drained
                    && fleet.status == FleetStatus::Running
                    && !is_stopping.get()
                {
                    self.begin_step(node).await?;
                }
            }
            match (self.running.is_empty(), is_stopping.get()) {
                (true, _) if fleet.status != FleetStatus::Running => return Ok(Some(fleet)),
                (true, true) => return Ok(None),
                (false, true) if !std::mem::replace(&mut is_told, true) => {
                    self.board.tell("waiting for the steps that have begun; a second Ctrl-C leaves them");
                }
                _ => {}
            }
        }
    }

    /// Returns whether the server took it. If not, another command has the step.
    async fn tell_server(&self, node: &str, step: &Step) -> Result<bool, ClientError> {
        let request = || {
            self.client
                .request(Method::PUT, &["unmoor", "fleet", self.id, "step", node])
                .json(&json!({ "Step": step, "Runner": self.runner }))
        };
        match self.board.insist::<IgnoredAny>(self.client, request).await {
            Err(error) if error.status() == Some(StatusCode::CONFLICT) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    async fn begin_step(&mut self, node: &NodeDrain) -> Result<(), ClientError> {
        if self.running.contains_key(&node.id) || !self.tell_server(&node.id, &Step::Begun).await? {
            return Ok(());
        }
        match Running::start(self.step, self.id, node) {
            Ok(running) => drop(self.running.insert(node.id.clone(), (node.name.clone(), running))),
            Err(error) => {
                self.report(
                    &node.id,
                    &node.name,
                    Step::Failed(format!("its step could not be started: {error}")),
                )
                .await?
            }
        }
        Ok(())
    }

    async fn report_steps(&mut self) -> Result<(), ClientError> {
        for (id, (name, mut running)) in std::mem::take(&mut self.running) {
            let verdict = running.verdict();
            running
                .news(verdict.is_some())
                .lines()
                .for_each(|line| self.board.tell(&format!("{name} | {line}")));
            match verdict {
                Some(verdict) => self.report(&id, &name, verdict).await?,
                None => drop(self.running.insert(id, (name, running))),
            }
        }
        Ok(())
    }

    async fn report(&self, id: &str, name: &str, verdict: Step) -> Result<(), ClientError> {
        let what = if let Step::Failed(why) = &verdict { why } else { "its step is done" };
        self.board.tell(&format!("{name}: {what}"));
        self.tell_server(id, &verdict).await.map(drop)
    }
}
