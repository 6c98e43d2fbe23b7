//! Random drains, judged by what the nodes themselves run: the budget holds, complete means empty,
//! and what can move does.

use std::collections::BTreeMap;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::prelude::*;

#[derive(Clone, Debug)]
enum Act {
    Drain(usize),
    Cancel(usize),
    AddNode,
    /// A node reads its orders: it starts what is new and begins to stop what it is told to.
    Read(usize),
    /// One allocation gets healthy, or finishes stopping.
    Advance(usize),
    /// A node's oldest report arrives.
    Deliver(usize),
    /// An actor plans for a job on the current snapshot.
    Plan(usize),
    /// The oldest plan, stale or not, reaches `apply`.
    Commit,
    WatchNode(usize),
}

fn acts() -> impl Strategy<Value = Vec<Act>> {
    let any = || 0..1000usize;
    let act = prop_oneof![
        2 => any().prop_map(Act::Drain),
        1 => any().prop_map(Act::Cancel),
        1 => Just(Act::AddNode),
        6 => any().prop_map(Act::Read),
        6 => any().prop_map(Act::Advance),
        6 => any().prop_map(Act::Deliver),
        6 => any().prop_map(Act::Plan),
        5 => Just(Act::Commit),
        3 => any().prop_map(Act::WatchNode),
    ];
    prop::collection::vec(act, 0..250)
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Starting,
    Healthy,
    Stopping,
    Gone,
}

struct World {
    cluster: Cluster,
    nodes: Vec<NodeId>,
    /// Each service with the fewest healthy allocations that it may have.
    floors: Vec<(JobKey, usize)>,
    allocs: BTreeMap<AllocId, (Alloc, Life)>,
    reports: Vec<(NodeId, Command)>,
    plans: Vec<Command>,
}

impl World {
    fn new(services: &[(u32, u32)], when_no_room: WhenNoRoom) -> Self {
        let mut cluster = Cluster::default();
        cluster.policy.when_no_room = when_no_room;
        let nodes = cluster.add_nodes(4, 6);
        cluster.start("logs", spec(System, 1));
        let mut floors = Vec::new();
        for (at, &(count, max_parallel)) in services.iter().enumerate() {
            cluster.start(
                &format!("job-{at}"),
                service(count, |group| group.migrate.max_parallel = max_parallel),
            );
            floors.push((key(&format!("job-{at}")), count.saturating_sub(max_parallel) as usize));
        }
        let allocs =
            cluster.state.allocs(..).map(|alloc| (alloc.id, (Alloc::clone(alloc), Life::Healthy))).collect();
        Self { cluster, nodes, floors, allocs, reports: Vec::new(), plans: Vec::new() }
    }

    fn act(&mut self, act: &Act) {
        let node = |pick: usize| self.nodes[pick % self.nodes.len()];
        let command = match *act {
            Act::Drain(pick) => Some(drain(node(pick), Deadline::Never)),
            Act::Cancel(pick) => Some(cancel(node(pick))),
            Act::WatchNode(pick) => {
                Some(Command::Drain(DrainCommand::Advance { node: node(pick), stage_grace: secs(30) }))
            }
            Act::Commit => (!self.plans.is_empty()).then(|| self.plans.remove(0)),
            Act::Deliver(pick) => {
                let at = self.reports.iter().position(|(from, _)| *from == node(pick));
                at.map(|at| self.reports.remove(at).1)
            }
            Act::AddNode => {
                self.nodes.push(self.cluster.ids.fresh());
                Some(registration(*self.nodes.last().unwrap(), profile("extra", 6)))
            }
            Act::Read(pick) => {
                for alloc in self.cluster.state.assigned_to(node(pick)) {
                    let (_, life) =
                        self.allocs.entry(alloc.id).or_insert((Alloc::clone(alloc), Life::Starting));
                    if alloc.desired.stop.is_some() && *life != Life::Gone {
                        *life = Life::Stopping;
                    }
                }
                None
            }
            Act::Advance(pick) => {
                let mut busy: Vec<_> = self
                    .allocs
                    .values_mut()
                    .filter(|(_, life)| matches!(life, Life::Starting | Life::Stopping))
                    .collect();
                let count = busy.len().max(1);
                if let Some((alloc, life)) = busy.get_mut(pick % count) {
                    let starts = *life == Life::Starting;
                    *life = if starts { Life::Healthy } else { Life::Gone };
                    let (status, healthy) = if starts { (Running, Some(true)) } else { (Complete, None) };
                    self.reports.push((alloc.node, report(alloc, status, healthy)));
                }
                None
            }
            Act::Plan(pick) => {
                let jobs: Vec<JobKey> = self.cluster.state.known_jobs().cloned().collect();
                let job = &jobs[pick % jobs.len()];
                self.plans.extend(self.cluster.moves(job).command.map(Command::Job));
                self.plans
                    .extend(plan_job(&mut self.cluster.draft(), job).unwrap().command.map(Command::Job));
                None
            }
        };
        if let Some(command) = command {
            let _ = self.cluster.try_apply(&command);
        }
        self.check();
    }

    fn check(&self) {
        for (job, floor) in &self.floors {
            let healthy = self
                .allocs
                .values()
                .filter(|(alloc, life)| alloc.job == *job && *life == Life::Healthy)
                .count();
            assert!(healthy >= *floor, "{job} fell to {healthy} healthy allocations, below {floor}");
        }
        for node in self.cluster.state.nodes(..) {
            if !node.eligible
                && node.last_drain.as_ref().is_some_and(|last| last.status == DrainStatus::Complete)
            {
                let is_empty =
                    self.allocs.values().all(|(alloc, life)| alloc.node != node.id || *life == Life::Gone);
                assert!(is_empty, "the drain of {} is complete, but it still runs something", node.id);
            }
        }
    }

    /// Lets everyone act, in turn, until nothing changes.
    fn rest(&mut self) {
        loop {
            let before = (self.cluster.state.index(), self.allocs.len());
            for pick in 0..self.nodes.len().max(self.floors.len() + 1) {
                for act in &[Act::Plan(pick), Act::WatchNode(pick), Act::Read(pick)] {
                    self.act(act);
                }
                while !self.plans.is_empty() {
                    self.act(&Act::Commit);
                }
            }
            while self.allocs.values().any(|(_, life)| matches!(life, Life::Starting | Life::Stopping)) {
                self.act(&Act::Advance(0));
            }
            while let Some((from, _)) = self.reports.first() {
                self.act(&Act::Deliver(self.nodes.iter().position(|node| node == from).unwrap()));
            }
            if before == (self.cluster.state.index(), self.allocs.len()) {
                return;
            }
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn drains_keep_budgets_end_empty_and_make_progress(
        services in prop::collection::vec((1..=5u32, 1..=3u32), 1..=4),
        when_no_room in prop_oneof![Just(WhenNoRoom::Hold), Just(WhenNoRoom::Stop)],
        acts in acts(),
    ) {
        let mut world = World::new(&services, when_no_room);
        for act in &acts {
world.act(act);
}
        world.rest();
        let state = &world.cluster.state;
        prop_assert!(state.indexes_are_sound());
        // At rest, only a full cluster excuses a drain, and everything left on its node says why.
        for node in state.draining_nodes() {
            prop_assert!(state.nodes(..).all(|n| !n.eligible || state.used_on(n.id) == n.profile.capacity));
            let waits = explain_node(state, &Spread, &|_| world.cluster.rules, state.node(node).unwrap(), world.cluster.now);
            prop_assert_eq!(waits.len(), state.assigned_to(node).count());
            prop_assert!(waits.iter().all(|waiting| waiting.wait != Wait::Unblocked));
        }
        for _ in 0..4 {
world.act(&Act::AddNode);
}
        world.rest();
        prop_assert_eq!(world.cluster.state.draining_nodes().count(), 0);
        for ((job, _), (count, _)) in world.floors.iter().zip(&services) {
            prop_assert_eq!(world.cluster.state.tally(job, "main").healthy(), *count);
        }
    }
}
