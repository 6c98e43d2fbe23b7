//! Measures real servers from outside, with synthetic nodes, and prints the tables of `docs/performance.md`.
//! It reads `/proc`, so it needs Linux. `benches/run` builds and starts it.

mod api;
mod drains;
mod extremes;
mod fleet;
mod growth;
mod link;
#[path = "../../tests/system/nomad_rpc.rs"]
mod nomad_rpc;
mod server;

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::LocalSet;

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// Drains on Nomad, on unmoor attached to Nomad, and on unmoor alone
    Compare,
    /// The server's CPU time for the same work at ten times the size
    Growth,
    /// Deadlines under load, and a server with a million allocations
    Extremes,
}

#[derive(Parser)]
#[command(name = "benches/run")]
struct Options {
    #[arg(default_value = "compare")]
    table: Table,
    /// Run only the cases whose name holds this text
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// The full nodes of the fleet case
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(10..=20_000))]
    nodes: u32,
    /// The servers to compare
    #[arg(long, value_delimiter = ',', default_value = "nomad,attached,redb,etcd")]
    setups: Vec<drains::Setup>,
    #[arg(long, value_name = "FILE", default_value = "unmoor")]
    unmoor: PathBuf,
    #[arg(long, value_name = "FILE", default_value = "nomad")]
    nomad: PathBuf,
    #[arg(long, value_name = "FILE", default_value = "etcd")]
    etcd: PathBuf,
}

impl Options {
    fn wants(&self, case: &str) -> bool {
        case.to_lowercase().contains(&self.only.to_lowercase())
    }
}

/// There must be at least one value.
fn median<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> T {
    let mut values: Vec<T> = values.into_iter().collect();
    values.sort();
    values[values.len() / 2]
}

/// With about three digits.
fn show_time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds >= 10.0 => format!("{seconds:.1} s"),
        seconds if seconds >= 1.0 => format!("{seconds:.2} s"),
        seconds if seconds >= 0.1 => format!("{:.0} ms", seconds * 1e3),
        seconds if seconds >= 0.001 => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{:.0} µs", seconds * 1e6),
    }
}

fn print_row(cells: &[impl AsRef<str>]) {
    println!("| {} |", cells.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(" | "));
}

fn print_head(cells: &[&str]) {
    print_row(cells);
    println!("{}|", "|---".repeat(cells.len()));
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    // Each node has two connections.
    let most_files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })?;
    let run = async {
        match options.table {
            Table::Compare => drains::print_table(&options).await,
            Table::Growth => growth::print_table(&options).await,
            Table::Extremes => extremes::print_table(&options).await,
        }
    };
    LocalSet::new().run_until(run).await
}
