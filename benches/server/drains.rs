//! The same drains on Nomad, on unmoor attached to Nomad, and on unmoor alone.

use std::{
    process::Stdio,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use futures_util::future::{join_all, try_join_all};
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

use crate::{
    Options, api::job, fleet::Fleet, link::Link, median, print_head, print_row, server::Server, show_time,
};

const HOUR: Duration = Duration::from_secs(3600);
/// A drain has hung if its node still counts as draining this long after it is empty.
const HUNG_AFTER: Duration = Duration::from_secs(20);
/// Lets the server finish with the first placement.
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, ValueEnum)]
pub enum Setup {
    /// Nomad's own drainer
    Nomad,
    /// `unmoor drain` against Nomad
    Attached,
    /// unmoor's own server, with its default store
    Redb,
    /// The same with three members of etcd
    Etcd,
}

impl Setup {
    fn title(self) -> &'static str {
        match self {
            Self::Nomad => "Nomad",
            Self::Attached => "`unmoor drain` on Nomad",
            Self::Redb => "unmoor on redb",
            Self::Etcd => "unmoor on etcd",
        }
    }
}

#[derive(Clone, Copy)]
enum Case {
    Chain,
    SlowChain,
    Deadline,
    Fleet,
}

impl Case {
    const ALL: [Self; 4] = [Self::Chain, Self::SlowChain, Self::Deadline, Self::Fleet];

    fn title(self, nodes: u32) -> String {
        match self {
            Self::Chain => "Chain: ten moves, one at a time".into(),
            Self::SlowChain => "The same with 2 s to get healthy; the floor is 20 s".into(),
            Self::Deadline => "Deadline: lateness of a forced stop".into(),
            Self::Fleet => format!("Fleet: {} of {nodes} nodes drain", nodes.div_ceil(10)),
        }
    }
}

struct Figures {
    time: Duration,
    cpu: Duration,
    peak_mib: u64,
    hung: usize,
}

struct Run<'a> {
    options: &'a Options,
    setup: Setup,
    fleet: Fleet,
    server: Server,
}

pub async fn print_table(options: &Options) -> Result<()> {
    let titles = options.setups.iter().map(|setup| setup.title());
    print_head(&["Case"].into_iter().chain(titles).collect::<Vec<_>>());
    for case in Case::ALL {
        let title = case.title(options.nodes);
        if !options.wants(&title) {
            continue;
        }
        let mut columns: Vec<Vec<Figures>> = options.setups.iter().map(|_| Vec::new()).collect();
        // The setups take turns, since the machine's speed drifts.
        for _ in 0..options.runs {
            for (setup, runs) in options.setups.iter().zip(&mut columns) {
                let figures = async { Run::start(options, *setup).await?.measure(case).await };
                runs.push(figures.await.with_context(|| format!("{title}, with {}", setup.title()))?);
            }
        }
        let print = |title: &str, show: &dyn Fn(&[Figures]) -> String| {
            let cells = columns.iter().map(|runs| show(runs));
            print_row(&[title.to_owned()].into_iter().chain(cells).collect::<Vec<_>>());
        };
        print(&title, &|runs| show_time(median(runs.iter().map(|run| run.time))));
        if matches!(case, Case::Fleet) {
            print("The server's CPU time for that", &|runs| {
                show_time(median(runs.iter().map(|run| run.cpu)))
            });
            print("Its peak memory", &|runs| format!("{} MiB", median(runs.iter().map(|run| run.peak_mib))));
            print("Drains that hung", &|runs| median(runs.iter().map(|run| run.hung)).to_string());
        }
    }
    Ok(())
}

impl<'a> Run<'a> {
    async fn start(options: &'a Options, setup: Setup) -> Result<Self> {
        let server = match setup {
            Setup::Nomad | Setup::Attached => Server::nomad(options).await?,
            Setup::Redb => Server::unmoor(options, "", &[]).await?,
            Setup::Etcd => Server::unmoor_on_etcd(options).await?,
        };
        Ok(Self { options, setup, fleet: Fleet::default(), server })
    }

    async fn measure(self, case: Case) -> Result<Figures> {
        match case {
            Case::Chain => self.chain(Duration::ZERO).await,
            Case::SlowChain => self.chain(Duration::from_secs(2)).await,
            Case::Deadline => self.deadline().await,
            Case::Fleet => self.fleet().await,
        }
    }

    async fn chain(mut self, healthy_after: Duration) -> Result<Figures> {
        let full = self.fleet.add(&self.server, 1, 20).await?;
        self.server.api.submit(&job("web", "service", 10)).await?;
        self.fleet.until("the placement", |ledger| ledger.healthy() == 10).await?;
        self.fleet.add(&self.server, 2, 20).await?;
        self.fleet.ledger().borrow_mut().healthy_after = healthy_after;
        self.timed_drain(&full, 9).await
    }

    async fn fleet(mut self) -> Result<Figures> {
        let nodes = self.options.nodes as usize;
        let full = self.fleet.add(&self.server, nodes, 10).await?;
        let jobs = nodes / 2;
        for number in 0..jobs {
            let mut job = job(&format!("job-{number}"), "service", 20);
            job["TaskGroups"][0]["Migrate"]["MaxParallel"] = 2.into();
            self.server.api.submit(&job).await?;
        }
        self.fleet.until("a full fleet", |ledger| ledger.healthy() == jobs * 20).await?;
        self.fleet.add(&self.server, nodes / 5, 10).await?;
        let draining: Vec<Rc<Link>> = full.into_iter().step_by(10).collect();
        self.timed_drain(&draining, 18).await
    }

    async fn deadline(mut self) -> Result<Figures> {
        const DEADLINE: Duration = Duration::from_secs(3);
        let nodes = self.fleet.add(&self.server, 1, 20).await?;
        self.server.api.submit(&job("report", "batch", 1)).await?;
        self.fleet.until("the placement", |ledger| ledger.healthy() == 1).await?;
        let began = Instant::now();
        let _command = self.start_drains(&nodes, DEADLINE).await?;
        self.fleet.until("the forced stop", |ledger| ledger.is_empty(&nodes[0])).await?;
        let time =
            began.elapsed().checked_sub(DEADLINE).context("the work was stopped before the deadline")?;
        Ok(Figures { time, cpu: Duration::ZERO, peak_mib: 0, hung: 0 })
    }

    /// Returns the command that does the draining, if one does.
    async fn start_drains(&self, nodes: &[Rc<Link>], deadline: Duration) -> Result<Option<Child>> {
        if !matches!(self.setup, Setup::Attached) {
            try_join_all(nodes.iter().map(|node| self.server.api.drain(&node.id, deadline))).await?;
            return Ok(None);
        }
        let mut command = Command::new(&self.options.unmoor);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("NOMAD_ADDR", self.server.api.url());
        command.args(["drain", "--deadline", &format!("{}s", deadline.as_secs())]);
        command.args(nodes.iter().map(|node| &node.name));
        Ok(Some(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .kill_on_drop(true)
                .spawn()?,
        ))
    }

    /// Measures until the nodes are empty and every job is whole again. No job may fall below `floor`.
    async fn timed_drain(&self, nodes: &[Rc<Link>], floor: usize) -> Result<Figures> {
        sleep(SETTLE).await;
        let whole = self.fleet.ledger().borrow().healthy();
        let cpu_before = self.server.cpu_time()?;
        let began = Instant::now();
        let _command = self.start_drains(nodes, HOUR).await?;
        self.fleet
            .until("the moves", |ledger| {
                ledger.healthy() == whole && nodes.iter().all(|node| ledger.is_empty(node))
            })
            .await?;
        let time = began.elapsed();
        let cpu = self.server.cpu_time()?.saturating_sub(cpu_before);
        let fewest = self.fleet.ledger().borrow().fewest_healthy.unwrap_or(floor);
        ensure!(fewest >= floor, "a job fell to {fewest} healthy allocations, below its floor of {floor}");

        let has_hung = async |node: &Rc<Link>| {
            let path = format!("node/{}", node.id);
            let ended = self.server.api.until(&path, |node| node["DrainStrategy"].is_null());
            !matches!(timeout(HUNG_AFTER, ended).await, Ok(Ok(())))
        };
        let hung = join_all(nodes.iter().map(has_hung)).await.into_iter().filter(|hung| *hung).count();
        Ok(Figures { time, cpu, peak_mib: self.server.peak_mib()?, hung })
    }
}
