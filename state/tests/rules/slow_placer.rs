//! A pass ends when its time is up, and the next one gets further.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::prelude::*;

const CALL_TIME: Duration = Duration::from_millis(17);

#[derive(Default)]
struct Counting(AtomicU32);

impl Placer for Counting {
    fn place(&self, state: &State, ask: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        self.0.fetch_add(1, SeqCst);
        Spread.place(state, ask)
    }
}

/// Plans one pass of 20 ms. Returns how often the placer was asked, and whether there is more to do.
fn pass(cluster: &mut Cluster, failed: &mut FailedPlacements) -> (u32, bool) {
    let placer = Counting::default();
    let elapsed = || CALL_TIME * placer.0.load(SeqCst);
    let mut draft = Draft::new(cluster.state.clone(), cluster.now, &mut cluster.ids, &placer, 1000)
        .with_time_limit(Duration::from_millis(20), &elapsed);
    draft.failed_placements = std::mem::take(failed);
    let scheduled = plan_job(&mut draft, &key("db")).unwrap();
    *failed = draft.failed_placements;
    if let Some(command) = scheduled.command.map(Command::Job) {
        cluster.try_apply(&command).unwrap();
    }
    (placer.0.load(SeqCst), scheduled.cut_short)
}

#[test]
fn the_last_allocation_is_reached_behind_many_that_find_no_node() {
    let mut cluster = Cluster::default();
    cluster.add_storage_node(9);
    cluster.run(register_volume("data[9]", disk("data[9]")));
    let shards = database(|group| {
        group.count = 10;
        group.volumes[0].per_alloc = true;
    });
    cluster.try_apply(&Command::Job(JobCommand::Register(Submission::new(key("db"), shards)))).unwrap();
    let mut failed = FailedPlacements::default();
    for _ in 0..4 {
        assert_eq!(pass(&mut cluster, &mut failed), (2, true));
    }
    cluster.try_apply(&register_volume("data[0]", disk("data[0]"))).unwrap();
    failed.room_may_have_appeared();
    assert_eq!(pass(&mut cluster, &mut failed), (2, true), "what it remembers is out of date");
    assert_eq!(cluster.active("db").len(), 1);
    while pass(&mut cluster, &mut failed).1 {}
    assert_eq!(cluster.active("db").iter().map(|alloc| alloc.index).collect::<Vec<_>>(), [0, 9]);
}
