//! The placer's shortcuts and the indexes behind them, against a check of every node.

use std::{collections::BTreeMap, sync::Arc};

use proptest::{prelude::*, test_runner::RngSeed};

use crate::prelude::*;

const RULES: [(&str, Operator, &str); 9] = [
    ("${meta.zone}", Operator::Equal, "z1"),
    ("${meta.rack}", Operator::Equal, "r3"),
    ("${meta.host}", Operator::Regexp, "7$"),
    ("${meta.host}", Operator::Equal, "h150"),
    ("${node.class}", Operator::NotEqual, "c0"),
    ("${meta.zone}", Operator::DistinctProperty, "9"),
    ("${meta.rack}", Operator::DistinctProperty, ""),
    ("${node.unique.name}", Operator::DistinctProperty, ""),
    ("", Operator::DistinctHosts, ""),
];

#[derive(Clone, Debug)]
enum Act {
    /// Registers the node anew, which may change its labels.
    Register {
        node: usize,
        rack: usize,
        capacity: u64,
    },
    Purge(usize),
    Run {
        job: usize,
        count: u32,
        rules: Vec<usize>,
    },
    PurgeJob(usize),
}

fn act() -> impl Strategy<Value = Act> {
    let rules = prop::collection::vec(0..RULES.len(), 0..3);
    prop_oneof![
        3 => (0..170usize, 0..70usize, 0..4u64).prop_map(|(node, rack, capacity)| Act::Register { node, rack, capacity }),
        1 => (0..170usize).prop_map(Act::Purge),
        3 => (0..3usize, 1..90u32, rules).prop_map(|(job, count, rules)| Act::Run { job, count, rules }),
        1 => (0..3usize).prop_map(Act::PurgeJob),
    ]
}

fn node_id(number: usize) -> NodeId {
    NodeId::named(&number.to_string())
}

fn command(act: Act) -> Command {
    match act {
        Act::Register { node, rack, capacity } => {
            let mut profile = profile(&format!("node-{node}"), capacity);
            profile.class = format!("c{}", node % 2);
            let [host, rack, zone] = [format!("h{node}"), format!("r{rack}"), format!("z{}", rack % 2)];
            profile.meta = labels(&[("host", &host), ("rack", &rack), ("zone", &zone)]);
            registration(node_id(node), profile)
        }
        Act::Purge(node) => NodeCommand::Purge { node: node_id(node) }.into(),
        Act::Run { job, count, rules } => {
            let mut spec = service(count, |group| group.update.max_parallel = 0);
            spec.constraints
                .extend(rules.iter().map(|rule| RULES[*rule]).map(|it| Constraint::new(it.0, it.1, it.2)));
            JobCommand::Register(Submission::new(key(&format!("job-{job}")), spec)).into()
        }
        Act::PurgeJob(job) => {
            JobCommand::Stop { job: key(&format!("job-{job}")), purge: true, skip_shutdown_delay: false }
                .into()
        }
    }
}

fn check_job(state: &State, job: &Job) {
    let request = PlacementRequest { job, group: &job.spec.groups[0], index: 0, replacing: None };
    let fits_somewhere = state.nodes(..).any(|node| request.check(state, node).is_ok());
    match Spread.place(state, &request) {
        Ok(choice) => assert_eq!(request.check(state, state.node(choice.node).unwrap()), Ok(())),
        Err(failure) => {
            assert!(!fits_somewhere);
            let ruled_out: u32 = failure.filtered.values().chain(failure.exhausted.values()).sum();
            assert_eq!(
                ruled_out as usize,
                state.nodes(..).filter(|node| node.takes_work()).count(),
                "{failure}"
            );
        }
    }
    for rule in job.spec.constraints.iter().filter(|rule| rule.operator == Operator::DistinctProperty) {
        let mut counted: BTreeMap<String, u32> = BTreeMap::new();
        for node in state.nodes(..) {
            let value = rule.property(node.id, &node.profile).unwrap();
            *counted.entry(value.into()).or_default() += state.tally(&job.key, "main").allocs_on(node.id);
        }
        for (value, count) in counted {
            let indexed =
                state.allocs_with_value(&job.key, &rule.left, &value).map(|counts| counts.values().sum());
            assert_eq!(indexed.unwrap_or(0), count, "{rule} {value}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// The fleet has 64 racks at first, so one more or less decides whether they part the nodes into classes.
    #[test]
    fn the_placer_finds_a_node_whenever_there_is_one(acts in prop::collection::vec(act(), 12)) {
        let mut cluster = Cluster::default();
        for node in 0..160 {
            cluster.just_apply(&command(Act::Register { node, rack: node % 64, capacity: 1 + node as u64 % 3 }));
        }
        for act in acts {
            // Purging what is not there is refused.
            let _ = cluster.try_apply(&command(act));
            cluster.settle();
            cluster.finish_stopping();
            assert!(cluster.state.indexes_are_sound());
            for job in cluster.state.jobs_in(DEFAULT_NAMESPACE) {
                check_job(&cluster.state, job);
            }
        }
    }
}

#[test]
fn records_that_are_read_back_share_their_templates_and_groups() {
    let cluster = Cluster::fleet(2, 10);
    let mut interner = Interner::default();
    let read_back =
        |record: Record| interner.intern(Record::from_bytes(&record.to_bytes().unwrap()).unwrap());
    let loaded = State::load(1, cluster.state.records().map(read_back));
    assert!(loaded.records().eq(cluster.state.records()));
    for state in [&cluster.state, &loaded] {
        let allocs: Vec<&Arc<Alloc>> = state.allocs_of(&key("job-0")).collect();
        assert!(allocs.iter().all(|alloc| Arc::ptr_eq(&alloc.template, &allocs[0].template)));
    }
    let [one, other] = ["job-0", "job-1"].map(|job| loaded.job(&key(job)).unwrap().spec.groups.as_ptr());
    assert_eq!(one, other);
}
