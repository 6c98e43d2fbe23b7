//! The operator, who starts, forces and cancels drains, and sees fleet drains through.

use std::{collections::BTreeMap, time::Duration};

use super::{Host, SharedHost, Step};
use crate::{
    api::{self, Drain, DrainState, Error, ErrorKind, FleetStatus, MaxNodes},
    engine::Engine,
    sim::attached::{
        cluster::Id,
        event::{DrainOrder, Event},
        scenario::Churn,
    },
};

/// How often the operator looks at the drains, and tries again what has found no engine.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

pub enum OperatorStep {
    Drain(Churn),
    DrainFleet(Churn),
    Cancel(Id),
    CancelAny,
    ForceAny,
    Look,
}

#[derive(Default)]
pub struct Operator {
    orders: BTreeMap<Id, DrainOrder>,
    /// What was last recorded of each drain: its state, and the code of its reason.
    seen: BTreeMap<Id, (DrainState, Option<String>)>,
    /// There is one at a time, and the operator leaves its nodes to it.
    fleet: Option<Fleet>,
}

#[derive(Clone)]
struct Fleet {
    id: String,
    nodes: Vec<Id>,
    cancel_at: Option<Duration>,
}

impl Host {
    fn set_order(&mut self, node: &Id, order: Option<DrainOrder>) {
        match order {
            Some(order) => self.operator.orders.insert(node.clone(), order),
            None => self.operator.orders.remove(node),
        };
        self.operator.seen.remove(node);
        self.record(Event::Ordered { node: node.clone(), order });
    }

    fn is_in_fleet(&self, node: &Id) -> bool {
        self.operator.fleet.as_ref().is_some_and(|fleet| fleet.nodes.contains(node))
    }

    /// One of the first nodes. Those that join at the end of the churn are never drained.
    fn any_node_outside_fleet(&mut self, is_wanted: impl Fn(&Operator, &Id) -> bool) -> Option<Id> {
        if self.is_calm() {
            return None;
        }
        let nodes = self.cluster.nodes.keys();
        let nodes = nodes.filter(|node| !self.is_in_fleet(node) && is_wanted(&self.operator, node));
        self.rng.choice(nodes.cloned().collect::<Vec<_>>())
    }

    fn any_drained_node(&mut self) -> Option<Id> {
        self.any_node_outside_fleet(|operator, node| operator.orders.contains_key(node))
    }

    pub fn has_fleet_drain(&self) -> bool {
        self.operator.fleet.is_some()
    }

    fn note_progress(&mut self, engine: &Engine, node: &Id) {
        let progress = match engine.drain_progress(node) {
            Ok(progress) => progress,
            Err(error) => return self.record(Event::EngineFault(format!("it has lost {node}: {error}"))),
        };
        self.verdict.see_drain(self.now(), node, &progress);
        let seen = (progress.state, progress.reason.as_ref().map(|reason| reason.code.clone()));
        if self.operator.seen.insert(node.clone(), seen.clone()) != Some(seen) {
            let reason = progress.reason.map(|reason| reason.text);
            self.record(Event::DrainSeen { node: node.clone(), state: progress.state, reason });
        }
    }
}

/// Notes each drain that has ended. This comes before each step, while the truth is still as it was at that end.
pub fn read_drains(host: &mut Host, engine: &Engine) {
    if host.operator.orders.is_empty() {
        return;
    }
    for node in engine.nodes().unwrap_or_default() {
        let Some((id, _)) = host.operator.orders.get_key_value(node.name.as_str()) else { continue };
        let was_draining =
            host.operator.seen.get(id).is_some_and(|(state, _)| *state == DrainState::Draining);
        // Reasons are costly, and only the operator's looks need them.
        if !(node.is_draining && was_draining) {
            host.note_progress(engine, &id.clone());
        }
    }
}

pub async fn operate(host: &SharedHost, engine: Option<&Engine>, step: OperatorStep) {
    let engine =
        engine.filter(|_| host.lock().checker.is_synced() || matches!(step, OperatorStep::Cancel(_)));
    let Some(engine) = engine else { return host.lock().schedule(LOOK_INTERVAL, Step::Operator(step)) };
    let session = Session { host, engine };
    let outcome = match step {
        OperatorStep::Drain(churn) => session.drain_any(churn).await,
        OperatorStep::DrainFleet(churn) => session.drain_fleet(churn).await,
        OperatorStep::Cancel(node) => session.cancel(Some(node)).await,
        OperatorStep::CancelAny => {
            let node = host.lock().any_drained_node();
            session.cancel(node).await
        }
        OperatorStep::ForceAny => session.force_any().await,
        OperatorStep::Look => session.look().await,
    };
    if let Err(error) = outcome {
        host.lock().record(Event::EngineFault(format!("it has refused the operator: {error}")));
    }
}

/// The operator at an engine that runs. An order is recorded before its call, since actions may come before that returns.
struct Session<'a> {
    host: &'a SharedHost,
    engine: &'a Engine,
}

fn drain_of(nodes: &[Id], churn: &Churn) -> Drain {
    Drain {
        deadline: churn.deadline,
        ignore_system_jobs: churn.ignore_system.unwrap_or_default(),
        ..Drain::nodes(nodes.iter().map(|node| &**node))
    }
}

impl Session<'_> {
    async fn start(&self, drain: &Drain) -> Result<api::Started, Error> {
        let order = DrainOrder {
            force_from: drain.deadline.map(|deadline| self.host.lock().now() + deadline),
            keeps_budgets: drain.max_nodes.is_some() && !drain.override_budgets,
            ignores_system: drain.ignore_system_jobs,
        };
        for node in &drain.nodes {
            self.host.lock().set_order(&node.as_str().into(), Some(order));
        }
        self.engine.drain(drain).await
    }

    async fn drain_any(&self, churn: Churn) -> Result<(), Error> {
        let Some(node) = self.host.lock().any_node_outside_fleet(|_, _| true) else { return Ok(()) };
        self.start(&drain_of(std::slice::from_ref(&node), &churn)).await?;
        if let Some(lasts) = churn.lasts {
            let mut host = self.host.lock();
            let lasts = host.episode(lasts);
            host.schedule(lasts, Step::Operator(OperatorStep::Cancel(node)));
        }
        Ok(())
    }

    async fn force_any(&self) -> Result<(), Error> {
        let Some(node) = self.host.lock().any_drained_node() else { return Ok(()) };
        self.start(&Drain { deadline: Some(Duration::ZERO), ..Drain::nodes([&*node]) }).await.map(drop)
    }

    async fn cancel(&self, node: Option<Id>) -> Result<(), Error> {
        let Some(node) = node else { return Ok(()) };
        {
            let mut host = self.host.lock();
            if host.is_in_fleet(&node) || !host.operator.orders.contains_key(&node) {
                return Ok(());
            }
            host.set_order(&node, None);
        }
        match self.engine.cancel_drain(&node).await {
            // Before its sync, an engine knows only the nodes that it has stored something for.
            Err(_) if !self.host.lock().checker.is_synced() => Ok(()),
            outcome => outcome,
        }
    }

    async fn drain_fleet(&self, churn: Churn) -> Result<(), Error> {
        if self.host.lock().has_fleet_drain() {
            return Ok(());
        }
        let mut nodes: Vec<Id> = Vec::new();
        for _ in 0..churn.nodes.unwrap_or(2) {
            let is_free =
                |operator: &Operator, node: &Id| !operator.orders.contains_key(node) && !nodes.contains(node);
            let node = self.host.lock().any_node_outside_fleet(is_free);
            nodes.extend(node);
        }
        if nodes.is_empty() {
            return Ok(());
        }
        let drain = Drain {
            max_nodes: Some(MaxNodes::Count(churn.parallel.unwrap_or(1))),
            has_step: churn.step.unwrap_or_default(),
            override_budgets: churn.override_budgets.unwrap_or_default(),
            ..drain_of(&nodes, &churn)
        };
        let id = self.start(&drain).await?.fleet_drain.unwrap_or_default();
        let mut host = self.host.lock();
        let cancel_at = churn.lasts.map(|lasts| host.now() + host.episode(lasts));
        host.operator.fleet = Some(Fleet { id, nodes, cancel_at });
        Ok(())
    }

    async fn look(&self) -> Result<(), Error> {
        let fleet = {
            let mut host = self.host.lock();
            host.schedule(LOOK_INTERVAL, Step::Operator(OperatorStep::Look));
            for node in host.operator.orders.clone().keys() {
                host.note_progress(self.engine, node);
            }
            host.operator.fleet.clone()
        };
        let Some(fleet) = fleet else { return Ok(()) };
        match self.tend_fleet(fleet).await {
            // The fleet drain may pause or end between the look and the call.
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            outcome => outcome,
        }
    }

    async fn tend_fleet(&self, fleet: Fleet) -> Result<(), Error> {
        let mut all = self.engine.fleet_drains()?.into_iter();
        let progress =
            all.find(|it| it.id == fleet.id).ok_or(Error::invalid("its fleet drain is not listed"))?;
        if progress.status == FleetStatus::Complete {
            return self.return_to_service(fleet).await;
        }
        let waits_for_the_dead = progress.out.iter().any(|node| {
            node.state == DrainState::Returning && self.host.lock().dead_nodes.contains(node.name.as_str())
        });
        if waits_for_the_dead || fleet.cancel_at.is_some_and(|at| at <= self.host.lock().now()) {
            self.engine.cancel_fleet_drain(&fleet.id).await?;
            return self.return_to_service(fleet).await;
        }
        if progress.status == FleetStatus::Paused {
            return self.engine.resume_fleet_drain(&fleet.id).await;
        }
        let awaiting_step =
            progress.out.iter().find(|node| progress.has_step && node.state == DrainState::Drained);
        if let Some(node) = awaiting_step {
            self.engine.fleet_step(&fleet.id, &node.name, api::Step::Begun).await?;
            self.engine.fleet_step(&fleet.id, &node.name, api::Step::Done).await?;
        }
        Ok(())
    }

    async fn return_to_service(&self, fleet: Fleet) -> Result<(), Error> {
        self.host.lock().operator.fleet = None;
        for node in fleet.nodes {
            self.cancel(Some(node)).await?;
        }
        Ok(())
    }
}
