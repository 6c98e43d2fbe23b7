//! What the machine is, under the names that Nomad's constraints use.

use std::{fs, num::NonZero, thread};

use unmoor_state::model::{Labels, Profile, Resources};

use crate::config::AgentConfig;

/// For a machine that does not tell its clock speed, as many ARM ones don't.
const ASSUMED_MHZ: u64 = 1000;

/// The value of the first line of a file that reads `key`, `separator`, value.
fn field(path: &str, key: &str, separator: char) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let (_, value) =
        text.lines().filter_map(|line| line.split_once(separator)).find(|(name, _)| name.trim() == key)?;
    Some(value.trim().trim_matches('"').to_owned())
}

fn megahertz() -> u64 {
    let rated = fs::read_to_string("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq").ok();
    let rated = rated.and_then(|khz| khz.trim().parse::<u64>().ok()).map(|khz| khz / 1000);
    let current = || field("/proc/cpuinfo", "cpu MHz", ':')?.split('.').next()?.parse().ok();
    rated.or_else(current).filter(|mhz| *mhz > 0).unwrap_or(ASSUMED_MHZ)
}

pub fn profile(name: Option<String>, config: &AgentConfig) -> Profile {
    let system = rustix::system::uname();
    let hostname = system.nodename().to_string_lossy().into_owned();
    let cores = thread::available_parallelism().map_or(1, NonZero::get) as u64;
    let mhz = megahertz();
    let memory_kb = field("/proc/meminfo", "MemTotal", ':')
        .and_then(|text| text.split(' ').next()?.parse().ok())
        .unwrap_or(0u64);
    let or_detected = |given: u64, detected: u64| if given > 0 { given } else { detected };
    let capacity = Resources {
        cpu: or_detected(config.cpu, cores * mhz),
        memory_mb: or_detected(config.memory_mb, memory_kb >> 10),
    };
    let arch = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        other => other,
    };
    let attributes = [
        ("kernel.name", Some(system.sysname().to_string_lossy().to_lowercase())),
        ("kernel.version", Some(system.release().to_string_lossy().into_owned())),
        ("kernel.arch", Some(system.machine().to_string_lossy().into_owned())),
        ("os.name", field("/etc/os-release", "ID", '=')),
        ("os.version", field("/etc/os-release", "VERSION_ID", '=')),
        ("cpu.arch", Some(arch.into())),
        ("cpu.modelname", field("/proc/cpuinfo", "model name", ':')),
        ("cpu.numcores", Some(cores.to_string())),
        ("cpu.frequency", Some(mhz.to_string())),
        ("cpu.totalcompute", Some(capacity.cpu.to_string())),
        ("memory.totalbytes", Some((capacity.memory_mb << 20).to_string())),
        ("driver.raw_exec", Some("1".into())),
        ("unique.hostname", Some(hostname.clone())),
        ("unique.network.ip-address", Some(super::address::detect().to_string())),
        ("unique.boot_id", Some(super::clock::BOOT_ID.clone()).filter(|id| !id.is_empty())),
        (Profile::RUNS_PROBES, Some("1".into())),
        ("unmoor.version", Some(env!("CARGO_PKG_VERSION").into())),
    ];
    Profile {
        problem: String::new(),
        alias: None,
        name: name.unwrap_or(hostname).into(),
        datacenter: config.datacenter.as_str().into(),
        class: config.class.clone(),
        attributes: attributes
            .into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect::<Labels>(),
        meta: config.meta.clone(),
        plugins: Vec::new(),
        capacity,
    }
}
