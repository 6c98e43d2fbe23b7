//! Follows a fleet drain, and runs the operator's step for each node that it has emptied.
//!
//! The server never runs a command. It only keeps which node is at which step, so that none is run twice.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
};

use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    board::Board,
    output::note,
    step::{Running, StepArgs},
    stop_signal,
};
use crate::{
    DrainState, FleetDrain, FleetStatus, NodeDrain, Step,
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
    /// Nodes whose step we asked to begin, with no answer.
    in_doubt: BTreeSet<String>,
    /// Nodes whose step someone else has begun.
    foreign: BTreeSet<String>,
}

impl<'a> Roller<'a> {
    pub fn new(client: &'a Client, id: &'a str, step: &'a StepArgs, board: Board) -> Self {
        Self {
            client,
            id,
            step,
            board,
            running: BTreeMap::new(),
            in_doubt: BTreeSet::new(),
            foreign: BTreeSet::new(),
        }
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
        let (mut index, mut is_told) = (0, false);
        loop {
            self.report_steps().await?;
            let query = [("index", &*index.to_string()), ("wait", REFRESH)]
                .map(|(name, value)| (name, value.to_owned()));
            let request = || self.client.request(Method::GET, &["unmoor", "fleet", self.id]).query(&query);
            let (fleet, next) = self.board.insist::<FleetDrain>(self.client, request).await?;
            index = next;
            self.board.keep(&fleet.out);
            self.board.count(fleet.done, fleet.nodes);
            for node in &fleet.out {
                self.board.show(node);
                self.begin_step(node, fleet.status == FleetStatus::Running && !is_stopping.get()).await?;
            }
            match (self.running.is_empty() && self.in_doubt.is_empty(), is_stopping.get()) {
                (true, _) if fleet.status != FleetStatus::Running => return Ok(Some(fleet)),
                (true, true) => return Ok(None),
                (false, true) if !std::mem::replace(&mut is_told, true) => {
                    self.board.tell("waiting for the steps that have begun; a second Ctrl-C leaves them");
                }
                _ => self.in_doubt.retain(|id| fleet.out.iter().any(|node| node.id == *id)),
            }
        }
    }

    fn news(&self, node: &str, step: &Step) -> RequestBuilder {
        self.client
            .request(Method::PUT, &["unmoor", "fleet", self.id, "step", node])
            .json(&json!({ "Step": step }))
    }

    async fn begin_step(&mut self, node: &NodeDrain, may_begin: bool) -> Result<(), ClientError> {
        let was_asked = self.in_doubt.remove(&node.id);
        match node.state {
            _ if self.step.exec.is_none() || self.running.contains_key(&node.id) => return Ok(()),
            DrainState::InStep if was_asked => {}
            DrainState::InStep => {
                if self.foreign.insert(node.id.clone()) {
                    self.board.tell(&format!(
                        "{}: another command began its step; if that is gone, resume with --repeat-steps",
                        node.name
                    ));
                }
                return Ok(());
            }
            DrainState::Drained if may_begin => {
                match self.client.send::<IgnoredAny>(self.news(&node.id, &Step::Begun)).await {
                    Ok(_) => {}
                    Err(error) if error.is_passing() || error.status() == Some(StatusCode::CONFLICT) => {
                        self.in_doubt.extend(error.is_passing().then(|| node.id.clone()));
                        return Ok(());
                    }
                    Err(error) => return Err(error),
                }
            }
            _ => return Ok(()),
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
        match self.board.insist::<IgnoredAny>(self.client, || self.news(id, &verdict)).await {
            // Someone has had the step repeated, and reports on it.
            Err(error) if error.status() == Some(StatusCode::CONFLICT) => Ok(()),
            reply => reply.map(drop),
        }
    }
}
