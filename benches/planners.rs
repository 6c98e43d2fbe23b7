//! `apply`, the placer and each planner. What writes works on a copy of the state, as the writer does.

use criterion::Criterion;
use unmoor_actors::dry_run::{self, DryRunRules};
use unmoor_state::{
    command::*, drain::*, explain::*, gc::*, liveness::*, model::*, scheduler::*, testing::*, volume::*,
};

use crate::bench;

fn first_node(cluster: &Cluster) -> NodeId {
    cluster.state.nodes(..).next().unwrap().id
}

fn react(cluster: &mut Cluster, command: &Command) {
    let claim_rules = cluster.rules;
    let rules = DryRunRules {
        placer: &Spread,
        drain: cluster.policy,
        claims: &|_| claim_rules,
        maintenance: Default::default(),
    };
    let stamp = Stamp { now: cluster.now, ids: cluster.ids.fork() };
    dry_run::react(&mut cluster.state, command, stamp, &rules).unwrap();
}

pub fn apply(criterion: &mut Criterion, fleet: &Cluster) {
    let node = first_node(fleet);
    let mut draining = fleet.clone();
    let alloc = fleet.state.assigned_to(node).next().unwrap();
    draining.just_apply(&drain(node, Deadline::Never));
    let moves = draining.moves(&alloc.job).command.unwrap().into();
    let cases = [
        ("apply/report", fleet, report(alloc, ClientStatus::Running, Some(false))),
        ("apply/drain", fleet, drain(node, Deadline::Never)),
        ("apply/lost-node", fleet, Command::Node(NodeCommand::MissedHeartbeat { node, brake: false })),
        ("apply/move", &draining, moves),
    ];
    for (name, cluster, command) in cases {
        bench(criterion, name, fleet.state.node_count(), || cluster.clone().just_apply(&command));
    }
}

pub fn placement(criterion: &mut Criterion, fleet: &Cluster) {
    let state = &fleet.state;
    let job = fleet.state.job(&key("job-0")).unwrap();
    let ask = PlacementRequest { job, group: &job.spec.groups[0], index: 0, replacing: None };
    bench(criterion, "place/fits", state.node_count(), || Spread.place(state, &ask).unwrap());
    let mut huge = ask.group.clone();
    huge.tasks[0].resources.memory_mb = 1 << 20;
    let ask = PlacementRequest { group: &huge, ..ask };
    bench(criterion, "place/no-room", state.node_count(), || Spread.place(state, &ask).unwrap_err());
}

pub fn work(criterion: &mut Criterion, fleet: &Cluster) {
    let nodes = fleet.state.node_count();
    let id = first_node(fleet);
    let mut cluster = fleet.clone();
    cluster.just_apply(&drain(id, Deadline::Never));
    cluster.just_apply(&Command::Job(JobCommand::Register(Submission::new(key("new"), service(20, |_| {})))));
    let state = cluster.state.clone();
    let now = cluster.now;
    let rules = cluster.rules;
    let node = cluster.node(id);
    let job = &state.assigned_to(id).next().unwrap().job;
    bench(criterion, "plan/moves", nodes, || cluster.moves(job).command.unwrap());
    bench(criterion, "plan/schedule-20", nodes, || plan_job(&mut cluster.draft(), &key("new")).unwrap());
    bench(criterion, "plan/drain", nodes, || decide_drain(&state, &node, &node.drain.unwrap(), HOUR, now));
    let deployment = state.running_deployment(&key("new")).unwrap();
    bench(criterion, "plan/deployment", nodes, || review_deployment(&state, deployment, now));
    bench(criterion, "plan/explain", nodes, || explain_node(&state, &Spread, &|_| rules, &node, now));
    let thresholds = GcThresholds { now, ..GcThresholds::default() };
    bench(criterion, "plan/garbage", nodes, || {
        garbage(&state, GcKind::Deployments, &thresholds).take(256).count()
    });
}

pub fn storage(criterion: &mut Criterion, fleet: &Cluster) {
    let mut cluster = fleet.clone();
    cluster.add_controller(&[Capability::Attach]);
    let node = cluster.add_storage_node(4);
    cluster.run(register_volume("data", disk("data")));
    cluster.register("db", database(|_| {}));
    cluster.mount(&cluster.active("db")[0], "data");
    cluster.run(NodeCommand::MissedHeartbeat { node, brake: false });
    let attachment = cluster.state.attachments_on(node).next().unwrap();
    bench(criterion, "plan/claim", fleet.state.node_count(), || {
        review(&cluster.state, attachment, &cluster.rules, cluster.now).call.unwrap()
    });
}

/// One job has five allocations for each node. A health report lets its next allocation move, or be updated.
pub fn one_large_job(criterion: &mut Criterion, nodes: usize) {
    let mut draining = Cluster::fleet(nodes, usize::MAX);
    let mut job = service(nodes as u32 * 5, |_| {});
    draining.launch("web", job.clone());
    let mut rolling = draining.clone();
    for node in draining.state.nodes(..).step_by(10).map(|node| node.id).collect::<Vec<_>>() {
        react(&mut draining, &drain(node, Deadline::Never));
    }
    job.groups[0].tasks[0].args.push("v2".into());
    react(&mut rolling, &Command::Job(JobCommand::Register(Submission::new(key("web"), job))));
    for (name, cluster) in [("large-job/drain-step", draining), ("large-job/rollout-step", rolling)] {
        let new = cluster.active("web").into_iter().find(|alloc| alloc.observed.healthy.is_none()).unwrap();
        let healthy = report(&new, ClientStatus::Running, Some(true));
        bench(criterion, name, nodes, || react(&mut cluster.clone(), &healthy));
    }
}
