//! `unmoor.drain_order`.

use crate::prelude::*;

/// A node with `app`, `mounter` and `proxy`, which must leave in that order.
fn tiered(kind: JobKind) -> (Cluster, NodeId) {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(3);
    for (job, order) in [("proxy", 200), ("app", 0), ("mounter", 1)] {
        let mut job_spec = spec(kind, 1);
        tier(order)(&mut job_spec.groups[0]);
        cluster.start(job, job_spec);
    }
    cluster.add_node(3);
    (cluster, node)
}

fn stopped(cluster: &Cluster) -> [usize; 3] {
    ["app", "mounter", "proxy"].map(|job| cluster.stopped(job))
}

#[test]
fn a_tier_is_told_to_stop_only_once_the_one_before_has_ended() {
    for (kind, deadline) in [
        (Service, Deadline::Never),
        (Service, Deadline::Now),
        (System, Deadline::Never),
        (Batch, Deadline::Now),
    ] {
        let (mut cluster, node) = tiered(kind);
        cluster.run(drain(node, deadline));
        let proxy = cluster.allocs("proxy").into_iter().find(|alloc| alloc.node == node).unwrap();
        assert!(matches!(cluster.wait_of(&proxy), Some(Wait::EarlierTier { .. })));
        for expected in [[1, 0, 0], [1, 1, 0], [1, 1, 1]] {
            assert_eq!(stopped(&cluster), expected, "{kind:?} {deadline:?}");
            cluster.finish_stopping();
        }
        assert_eq!(last_drain(&cluster, node), DrainStatus::Complete);
    }
}

#[test]
fn after_the_deadline_a_tier_that_never_ends_holds_the_next_for_a_bounded_time() {
    let (mut cluster, node) = tiered(Service);
    cluster.run(drain(node, Deadline::Now));
    let bound = Task::KILL_TIMEOUT + cluster.policy.stage_grace;
    cluster.pass(bound - NANO);
    assert_eq!(stopped(&cluster), [1, 0, 0]);
    cluster.pass(NANO);
    assert_eq!(stopped(&cluster), [1, 1, 0]);
    for _ in 0..6 {
        cluster.pass(bound);
    }
    assert_eq!((stopped(&cluster), last_drain(&cluster, node)), ([1, 1, 1], DrainStatus::Canceled));
}
