//! The demo's nodes, jobs and volume.

use std::time::Duration;

use crate::api::{Group, Job, JobKind, Node, Volume};

pub const PLUGIN: &str = "disks";
pub const DATABASE: &str = "postgres";
pub const SEARCH: &str = "search";
/// The one node of its class that the job `search` does not fill.
pub const SPARE: &str = "search-d1";

const RACKS: [(&str, &str); 4] = [("a", "east"), ("b", "east"), ("c", "west"), ("d", "west")];
const CLASSES_IN_A_RACK: [(&str, u32); 4] = [("web", 6), ("worker", 2), ("search", 1), ("db", 1)];

pub fn nodes() -> Vec<Node> {
    let mut nodes = Vec::new();
    for (rack, datacenter) in RACKS {
        for (class, count) in CLASSES_IN_A_RACK {
            for number in 1..=count {
                let mut node = Node::new(format!("{class}-{rack}{number}"), 4000, 8192);
                node.datacenter = datacenter.into();
                node.class = class.into();
                node.meta.insert("rack".into(), format!("rack-{rack}"));
                if class == "db" {
                    node.plugins.insert(PLUGIN.into(), node.name.clone());
                }
                nodes.push(node);
            }
        }
    }
    nodes
}

pub fn volume() -> Volume {
    Volume::new("orders", PLUGIN, "vol-0a1b2c")
}

pub fn jobs() -> Vec<Job> {
    let services = [
        ("storefront", Group { max_parallel: 3, ..group("web", 24, 1024) }),
        ("checkout", Group { max_parallel: 2, ..group("web", 12, 1024) }),
        ("accounts", group("web", 6, 512)),
        ("thumbnails", Group { max_parallel: 2, ..group("worker", 10, 1024) }),
        ("mailer", group("worker", 4, 512)),
        (SEARCH, group("search", 3, 6144)),
        (DATABASE, Group { volumes: vec![volume().id], ..group("db", 1, 4096) }),
    ];
    services.into_iter().map(|(id, group)| Job::new(id, JobKind::Service, [group])).collect()
}

fn group(class: &str, count: u32, memory_mb: u64) -> Group {
    Group {
        memory_mb,
        min_healthy_time: Duration::ZERO,
        constraints: vec![["${node.class}", "=", class].map(String::from)],
        ..Group::new("main", count, ["/usr/local/bin/serve"])
    }
}
