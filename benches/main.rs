//! Each benchmark runs at two sizes, ten times apart. Flat cost means that its two times are close.
#![allow(clippy::unwrap_used)]

mod planners;
mod store;

use std::time::Duration;

use criterion::Criterion;
use unmoor_state::testing::Cluster;

/// In nodes, each with ten allocations.
const SIZES: [usize; 2] = [1_000, 10_000];

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(10)
        .configure_from_args();
    for nodes in SIZES {
        let fleet = Cluster::fleet(nodes, 20);
        planners::apply(&mut criterion, &fleet);
        planners::placement(&mut criterion, &fleet);
        planners::work(&mut criterion, &fleet);
        planners::storage(&mut criterion, &fleet);
        planners::one_large_job(&mut criterion, nodes);
        store::load(&mut criterion, &fleet);
        store::group_commit(&mut criterion, &fleet);
        store::wake_up(&mut criterion, &fleet);
    }
    criterion.final_summary();
}

/// Names the benchmark after the size of the cluster.
fn bench<T>(criterion: &mut Criterion, name: &str, nodes: usize, mut routine: impl FnMut() -> T) {
    criterion.bench_function(&format!("{name}/{nodes}"), |bencher| bencher.iter(&mut routine));
}
