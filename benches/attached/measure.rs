//! Time, CPU time and memory of this process, and the speed of the disk.

use std::{
    fmt,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    time::{Duration, Instant},
};

use unmoor::attach::BoxError;

/// The unit of the times in `/proc/self/stat`.
const TICK: Duration = Duration::from_millis(10);
const FSYNCS: usize = 1000;

pub struct Stopwatch {
    started_at: Instant,
    cpu_before: Duration,
}

pub struct Cost {
    pub elapsed: Duration,
    cpu: Duration,
}

impl Stopwatch {
    pub fn start() -> Result<Self, BoxError> {
        Ok(Self { cpu_before: cpu_time()?, started_at: Instant::now() })
    }

    pub fn stop(self) -> Result<Cost, BoxError> {
        Ok(Cost { elapsed: self.started_at.elapsed(), cpu: cpu_time()? - self.cpu_before })
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2?} ({:.2?} of CPU)", self.elapsed, self.cpu)
    }
}

/// User and system time, of all threads.
fn cpu_time() -> Result<Duration, BoxError> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let (_, after_name) = stat.rsplit_once(')').ok_or("/proc/self/stat has no process name")?;
    let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<u32>);
    Ok(TICK * ticks.sum::<Result<u32, _>>()?)
}

pub fn peak_memory_mib() -> Result<u64, BoxError> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib: u64 = peak.ok_or("/proc/self/status has no VmHWM")?.trim_end_matches("kB").trim().parse()?;
    Ok(kib / 1024)
}

/// How long it takes to overwrite one page of a file in that directory, and sync it.
pub fn fsync_times(directory: &Path) -> Result<Vec<Duration>, BoxError> {
    let file = File::create(directory.join("fsync"))?;
    let mut times = Vec::new();
    for round in 0..FSYNCS {
        let began = Instant::now();
        file.write_all_at(&[round as u8; 4096], 0)?;
        file.sync_data()?;
        times.push(began.elapsed());
    }
    Ok(times)
}

pub fn quantiles(mut times: Vec<Duration>) -> String {
    times.sort();
    let at = |percent: usize| times[times.len() * percent / 100];
    format!("median {:.2?}, p99 {:.2?}", at(50), at(99))
}
