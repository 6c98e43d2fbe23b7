//! The server's CPU time for the same work in a cluster, and in one of ten times the size.

use std::{rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::LocalBoxFuture;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    Options,
    api::{constrained, job, send},
    fleet::register,
    link::Link,
    median, print_head, print_row,
    server::Server,
    show_time,
};

/// The nodes send no heartbeats, which would be most of the cost of a small case.
pub const NO_HEARTBEATS: &str = "[heartbeat]\nmin_ttl = '1h'";

/// Prepares a cluster of that size, and returns the CPU time of the work in it.
type Work = for<'a> fn(&'a Server, usize) -> LocalBoxFuture<'a, Result<Duration>>;

/// Each with its smaller size.
const CASES: [(&str, usize, Work); 12] = [
    (
        "Place one allocation under `distinct_property`, with a value for each of N nodes",
        200,
        |server, size| Box::pin(distinct_property(server, size, size)),
    ),
    ("The same with ten nodes in each rack", 200, |server, size| {
        Box::pin(distinct_property(server, size, size / 10))
    }),
    ("The same with five zones", 200, |server, size| Box::pin(distinct_property(server, size, 5))),
    ("Place 300 allocations on N nodes that each have their own meta value", 300, |server, size| {
        Box::pin(own_meta(server, size))
    }),
    ("Place 300 allocations with varied constraints on N varied nodes", 300, |server, size| {
        Box::pin(varied_fleet(server, size))
    }),
    ("Place one allocation of a job of N", 5000, |server, size| Box::pin(large_job(server, size))),
    ("The same for a system job on N nodes", 1000, |server, size| Box::pin(system_job(server, size))),
    ("100 allocations end while a system job is blocked on one of N nodes", 300, |server, size| {
        Box::pin(ends_beside_system_job(server, size))
    }),
    ("100 nodes join while a system job is blocked on one of N nodes", 300, |server, size| {
        Box::pin(joins_beside_system_job(server, size))
    }),
    ("100 allocations end while N jobs wait for capacity", 200, |server, size| Box::pin(queue(server, size))),
    ("Place 500 allocations in one job, with N readers of the event stream", 20, |server, size| {
        Box::pin(readers(server, size, 1))
    }),
    ("The same in 100 jobs", 20, |server, size| Box::pin(readers(server, size, 100))),
];

pub async fn print_table(options: &Options) -> Result<()> {
    print_head(&["Work", "N", "At N", "At 10 × N", "Ratio"]);
    for (title, size, work) in CASES {
        if !options.wants(title) {
            continue;
        }
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..options.runs {
            for (size, times) in [size, size * 10].into_iter().zip(&mut times) {
                let server = Server::unmoor(options, NO_HEARTBEATS, &[]).await?;
                times.push(work(&server, size).await.context(title)?);
            }
        }
        let [small, large] = times.map(median);
        let ratio = format!("{:.1}×", large.div_duration_f64(small));
        print_row(&[title, &size.to_string(), &show_time(small), &show_time(large), &ratio]);
    }
    Ok(())
}

async fn cpu_time_of(server: &Server, work: impl Future<Output = Result<()>>) -> Result<Duration> {
    let before = server.cpu_time_at_rest().await?;
    work.await?;
    Ok(server.cpu_time_at_rest().await?.saturating_sub(before))
}

async fn place_all(server: &Server, jobs: impl Iterator<Item = Value>) -> Result<()> {
    for job in jobs {
        server.api.place(&job).await?;
    }
    Ok(())
}

/// One job takes half as many allocations as there are nodes, and as many of each value as it may.
async fn distinct_property(server: &Server, nodes: usize, values: usize) -> Result<Duration> {
    register(server, 0..nodes, |number| (20, json!({ "rack": format!("r{}", number % values) }))).await?;
    let count = nodes / 2;
    let limit = count.div_ceil(values).to_string();
    let job = constrained(job("web", "service", count), &[["${meta.rack}", "distinct_property", &limit]]);
    Ok(cpu_time_of(server, server.api.place(&job)).await? / count as u32)
}

async fn own_meta(server: &Server, nodes: usize) -> Result<Duration> {
    register(server, 0..nodes, |number| (20, json!({ "host": format!("host-{number}") }))).await?;
    let jobs = (0..10).map(|number| job(&format!("job-{number}"), "service", 30));
    cpu_time_of(server, place_all(server, jobs)).await
}

fn varied_node(number: usize) -> (u64, Value) {
    let role = if number.is_multiple_of(23) { "db" } else { "app" };
    let mut meta = json!({
        "host": format!("{role}-{number}"),
        "rack": format!("r{}", number / 10),
        "zone": format!("z{}", number % 3),
        "kernel": format!("6.{}.0", number % 7),
        "image": format!("image-{}", number % 41),
    });
    if number.is_multiple_of(19) {
        meta["gpu"] = "true".into();
    }
    ([20, 40, 160][number % 11 % 3], meta)
}

async fn varied_fleet(server: &Server, nodes: usize) -> Result<Duration> {
    const RULES: [&[[&str; 3]]; 6] = [
        &[],
        &[["${meta.gpu}", "is_set", ""]],
        &[["${meta.rack}", "=", "r7"]],
        &[["${meta.host}", "regexp", "^db-"]],
        &[["${meta.kernel}", "version", ">= 6.3"], ["${meta.zone}", "!=", "z0"]],
        &[["${meta.rack}", "distinct_property", ""], ["", "distinct_hosts", ""]],
    ];
    register(server, 0..nodes, varied_node).await?;
    let numbered = |number: usize| {
        constrained(job(&format!("job-{number}"), "service", 10), RULES[number % RULES.len()])
    };
    // A cluster in use has jobs with such rules already.
    place_all(server, (0..6).map(numbered)).await?;
    cpu_time_of(server, place_all(server, (6..36).map(numbered))).await
}

async fn large_job(server: &Server, count: usize) -> Result<Duration> {
    register(server, 0..count / 10, |_| (20, json!({}))).await?;
    Ok(cpu_time_of(server, server.api.place(&job("web", "service", count))).await? / count as u32)
}

async fn system_job(server: &Server, nodes: usize) -> Result<Duration> {
    register(server, 0..nodes, |_| (20, json!({}))).await?;
    Ok(cpu_time_of(server, server.api.place(&job("logs", "system", 1))).await? / nodes as u32)
}

/// Returns the nodes.
async fn block_system_job(server: &Server, nodes: usize) -> Result<Vec<Rc<Link>>> {
    let nodes = register(server, 0..nodes, |number| (if number == 0 { 0 } else { 20 }, json!({}))).await?;
    ensure!(!server.api.schedule(&job("logs", "system", 1)).await?, "the system job is not blocked");
    Ok(nodes)
}

/// Each node reports the end of one allocation of a batch job, one after the other.
async fn end_allocs(nodes: &[Rc<Link>], allocs: &[Value]) -> Result<()> {
    for alloc in allocs {
        let node = nodes.iter().find(|node| alloc["NodeID"] == *node.id).context("an unknown node")?;
        node.report(alloc["ID"].as_str().unwrap_or_default(), "complete", None).await?;
        // Otherwise a slow server would handle several in one pass.
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

async fn place_batch_of_100(server: &Server) -> Result<Vec<Value>> {
    server.api.place(&job("report", "batch", 100)).await?;
    Ok(serde_json::from_value(server.api.get("job/report/allocations").await?)?)
}

async fn ends_beside_system_job(server: &Server, nodes: usize) -> Result<Duration> {
    let nodes = block_system_job(server, nodes).await?;
    let allocs = place_batch_of_100(server).await?;
    cpu_time_of(server, end_allocs(&nodes, &allocs)).await
}

async fn joins_beside_system_job(server: &Server, nodes: usize) -> Result<Duration> {
    block_system_job(server, nodes).await?;
    let join = async {
        for number in nodes..nodes + 100 {
            register(server, number..number + 1, |_| (20, json!({}))).await?;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    };
    cpu_time_of(server, join).await
}

async fn queue(server: &Server, waiting: usize) -> Result<Duration> {
    let nodes = register(server, 0..10, |_| (10, json!({}))).await?;
    let allocs = place_batch_of_100(server).await?;
    for number in 0..waiting {
        server.api.submit(&job(&format!("job-{number}"), "batch", 1)).await?;
    }
    cpu_time_of(server, end_allocs(&nodes, &allocs)).await
}

async fn readers(server: &Server, readers: usize, jobs: usize) -> Result<Duration> {
    register(server, 0..100, |_| (20, json!({}))).await?;
    let mut reading: JoinSet<()> = JoinSet::new();
    for _ in 0..readers {
        let mut stream = send(server.api.request(Method::GET, "event/stream")).await?;
        reading.spawn_local(async move { while let Ok(Some(_)) = stream.chunk().await {} });
    }
    let jobs = (0..jobs).map(|number| job(&format!("job-{number}"), "service", 500 / jobs));
    let time = cpu_time_of(server, place_all(server, jobs)).await?;
    ensure!(reading.try_join_next().is_none(), "the server has dropped a reader");
    Ok(time)
}
