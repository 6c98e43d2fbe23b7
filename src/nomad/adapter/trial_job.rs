//! The job that is planned, and never run, to ask Nomad whether an allocation has somewhere to go.
//!
//! It is the allocation's group alone, under another ID. Planning the real job with a higher count is refused for a
//! single-writer volume, and mixes the answer with the job's own updates. What depends on the real job's other
//! allocations or on its claims is turned into constraints.
//!
//! It is a batch job with no preferences. The same nodes fit, but Nomad then ranks two of them instead of many.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use unmoor_state::model::VolumeKey;

use crate::nomad::{
    cluster::{Job, View},
    seen,
};

pub const TRIAL_JOB: &str = "unmoor-room-check";
const NODE_ID: &str = "${node.unique.id}";

/// Which allocation is to get a replacement.
pub struct Trial<'a> {
    pub job: &'a Job,
    pub group: &'a seen::Group,
    pub alloc: &'a seen::Alloc,
    /// Nodes that must not be used, although Nomad would.
    pub excluded: &'a BTreeSet<String>,
}

impl Trial<'_> {
    fn constraints(&self) -> impl Iterator<Item = &seen::Constraint> {
        self.job.seen.constraints.iter().chain(&self.group.constraints).flatten()
    }

    /// Whether it matters which allocation moves, or where the job's others are.
    pub fn is_particular(&self) -> bool {
        self.group.volumes().next().is_some()
            || self.constraints().any(|rule| rule.operand.starts_with("distinct_"))
    }

    /// All that decides where an allocation fits. Groups with the same shape compete for the same room.
    pub fn shape(&self) -> Value {
        let group = self.group_json();
        let tasks = group["Tasks"].as_array().into_iter().flatten();
        let tasks: Vec<Value> =
            tasks.map(|task| json!([task["Driver"], task["Constraints"], task["Resources"]])).collect();
        let of_job = ["Namespace", "Datacenters", "NodePool", "Priority", "Constraints"]
            .map(|key| &self.job.json[key]);
        let of_group = ["Constraints", "EphemeralDisk", "Networks"].map(|key| &group[key]);
        json!([of_job, of_group, tasks, self.is_particular().then_some(&self.alloc.id)])
    }

    fn group_json(&self) -> &Value {
        let mut groups = self.job.json["TaskGroups"].as_array().into_iter().flatten();
        groups.find(|group| group["Name"] == *self.group.name && group.is_object()).unwrap_or(&Value::Null)
    }

    /// The view must hold the nodes in full if the trial [is particular](Self::is_particular).
    pub fn job(&self, view: &View, count: u32) -> Value {
        let mut constraints = self.group_json()["Constraints"].as_array().cloned().unwrap_or_default();
        constraints.extend(self.excluded.iter().map(|node| constraint(NODE_ID, "!=", node)));
        constraints.extend(self.distinct_constraints(view));
        constraints.extend(self.volume_constraints(view));

        let mut group = self.group_json().clone();
        group["Count"] = count.into();
        for unwanted in ["Scaling", "Update", "Migrate", "Affinities", "Spreads"] {
            group[unwanted] = Value::Null;
        }
        group["Constraints"] = constraints.into();
        group["Volumes"] = self.host_volumes().into();
        for task in group["Tasks"].as_array_mut().into_iter().flatten().filter(|task| task.is_object()) {
            for unwanted in ["VolumeMounts", "ScalingPolicies", "Affinities"] {
                task[unwanted] = Value::Null;
            }
        }
        let mut job = self.job.json.clone();
        job["ID"] = TRIAL_JOB.into();
        job["Type"] = "batch".into();
        job["TaskGroups"] = json!([group]);
        for unwanted in ["Multiregion", "VersionTag", "Update", "Affinities", "Spreads"] {
            job[unwanted] = Value::Null;
        }
        job
    }

    fn index(&self) -> u32 {
        self.alloc.index().unwrap_or(0)
    }

    fn host_volumes(&self) -> serde_json::Map<String, Value> {
        let mut volumes = serde_json::Map::new();
        for (name, request) in self.group.volumes.iter().flatten().filter(|(_, request)| !request.is_csi()) {
            let mut volume = self.group_json()["Volumes"][name].clone();
            volume["Source"] = request.source_for(self.index()).into();
            volume["PerAlloc"] = false.into();
            volumes.insert(name.clone(), volume);
        }
        volumes
    }

    /// Rules out the hosts and the values that the job's other allocations have used up.
    fn distinct_constraints(&self, view: &View) -> Vec<Value> {
        let key = self.job.key();
        let stays = |other: &&seen::Alloc| other.id != self.alloc.id && !other.is_stopping();
        let in_job: Vec<&seen::Alloc> = view.allocs_of(&key).filter(stays).collect();
        let in_group: Vec<&seen::Alloc> = view.allocs_in(&key, &self.group.name).filter(stays).collect();
        let mut constraints = Vec::new();
        for (rules, others) in [(&self.job.seen.constraints, in_job), (&self.group.constraints, in_group)] {
            for rule in rules.iter().flatten() {
                let (target, limit) = match &*rule.operand {
                    "distinct_hosts" if rule.right != "false" => (NODE_ID, 1),
                    "distinct_property" => (&*rule.left, rule.right.parse().unwrap_or(1)),
                    _ => continue,
                };
                let mut uses: BTreeMap<&str, u32> = BTreeMap::new();
                for value in others.iter().filter_map(|other| property(view.nodes.get(&other.node)?, target))
                {
                    *uses.entry(value).or_default() += 1;
                }
                let used_up = uses.into_iter().filter(|(_, uses)| *uses >= limit);
                constraints.extend(used_up.map(|(value, _)| constraint(target, "!=", value)));
            }
        }
        constraints
    }

    /// Allows only the nodes that can mount each volume.
    fn volume_constraints(&self, view: &View) -> Vec<Value> {
        let mut constraints = Vec::new();
        for request in self.group.volumes() {
            let nodes: Vec<&str> = if request.sticky {
                vec![&self.alloc.node]
            } else if request.is_csi() {
                let volume = view
                    .volumes
                    .get(&VolumeKey::new(&self.alloc.namespace, &request.source_for(self.index())));
                let can_mount =
                    |node: &&seen::Node| volume.is_some_and(|volume| can_mount(view, node, volume));
                view.nodes.values().filter(can_mount).map(|node| &*node.id).collect()
            } else {
                continue;
            };
            // Nomad refuses an empty list, and shows the list in its reason.
            let list = if nodes.is_empty() { "none".into() } else { nodes.join(",") };
            constraints.push(constraint(NODE_ID, "set_contains_any", &list));
        }
        constraints
    }
}

fn constraint(left: &str, operand: &str, right: &str) -> Value {
    json!({ "LTarget": left, "Operand": operand, "RTarget": right })
}

/// What a reason for which Nomad ruled nodes out means for the real job.
pub fn reason_for_real_job(nomads_reason: &str) -> &str {
    match nomads_reason.strip_prefix(NODE_ID) {
        Some(rule) if rule.starts_with(" set_contains_any") => "it cannot mount the volume",
        Some(rule) if rule.starts_with(" !=") => "it is to be drained, or runs another allocation of the job",
        _ => nomads_reason,
    }
}

fn property<'a>(node: &'a seen::Node, target: &str) -> Option<&'a str> {
    let name = target.strip_prefix("${")?.strip_suffix('}')?;
    let value = match name {
        "node.unique.id" => &node.id,
        "node.unique.name" => &node.name,
        "node.datacenter" => &node.datacenter,
        "node.class" => &node.node_class,
        "node.pool" => &node.node_pool,
        _ => match name.split_once('.')? {
            ("meta", key) => node.meta.as_ref()?.get(key)?,
            ("attr", key) => node.attributes.as_ref()?.get(key)?,
            _ => return None,
        },
    };
    Some(value)
}

fn can_mount(view: &View, node: &seen::Node, volume: &seen::Volume) -> bool {
    let Some(plugin) = node.mounters.as_ref().and_then(|plugins| plugins.get(&volume.plugin)) else {
        return false;
    };
    if !plugin.healthy || !volume.schedulable {
        return false;
    }
    let max_volumes = plugin.node_info.as_ref().map_or(0, |info| info.max_volumes);
    let is_here = |other: &&seen::Volume| {
        other.plugin == volume.plugin
            && other.holders().any(|(_, alloc)| alloc.is_some_and(|it| it.node == node.id))
    };
    if max_volumes > 0 && view.volumes.values().filter(is_here).count() as u64 >= max_volumes {
        return false;
    }
    let topology = plugin.node_info.as_ref().and_then(|info| info.accessible_topology.as_ref());
    let own = topology.and_then(|topology| topology.segments.clone()).unwrap_or_default();
    let mut places =
        volume.topologies.iter().flatten().flatten().filter_map(|it| it.segments.as_ref()).peekable();
    places.peek().is_none()
        || places.any(|place| place.iter().all(|(key, value)| own.get(key) == Some(value)))
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    /// The constraints added for moving `db.main[1]` off node `b`, while `db.main[0]` stays on `a`.
    fn added(mut group: Value) -> Vec<String> {
        group["Name"] = "main".into();
        let own = group["Constraints"].as_array().map_or(0, Vec::len);
        let job = Job::parse(json!({ "ID": "db", "Namespace": "default", "TaskGroups": [group] })).unwrap();
        let mut view = View::default();
        for (id, zone) in [("a", "1"), ("b", "2"), ("c", "2"), ("full", "2")] {
            let plugin = json!({ "Healthy": true, "NodeInfo": { "MaxVolumes": 1, "AccessibleTopology": { "Segments": { "zone": zone } } } });
            let node = json!({ "ID": id, "Meta": { "rack": zone }, "CSINodePlugins": { "disks": plugin } });
            view.nodes.insert(id.into(), from_value(node).unwrap());
        }
        for (index, node) in ["a", "b"].into_iter().enumerate() {
            let alloc = json!({
                "ID": node, "Name": format!("db.main[{index}]"), "Namespace": "default", "JobID": "db",
                "TaskGroup": "main", "NodeID": node,
            });
            view.put_alloc(from_value(alloc).unwrap());
        }
        let volume = json!({ "PluginID": "disks", "Schedulable": true, "Topologies": [{ "Segments": { "zone": "2" } }] });
        view.volumes.insert(VolumeKey::new("default", "data[1]"), from_value(volume).unwrap());
        let other = json!({ "PluginID": "disks", "WriteAllocs": { "x": null }, "Allocations": [{ "ID": "x", "NodeID": "full" }] });
        view.volumes.insert(VolumeKey::new("default", "unschedulable[1]"), from_value(other).unwrap());
        let group = job.group("main").unwrap();
        let trial =
            Trial { job: &job, group, alloc: &view.allocs["b"], excluded: &BTreeSet::new() }.job(&view, 1);
        let text =
            |rule: &Value| ["LTarget", "Operand", "RTarget"].map(|key| rule[key].as_str().unwrap()).join(" ");
        trial["TaskGroups"][0]["Constraints"].as_array().unwrap().iter().skip(own).map(text).collect()
    }

    #[test]
    fn other_allocations_and_volumes_become_constraints() {
        let racks =
            |limit| json!({ "Constraints": [constraint("${meta.rack}", "distinct_property", limit)] });
        let disk =
            |source| json!({ "Volumes": { "v": { "Type": "csi", "Source": source, "PerAlloc": true } } });
        let cases: [(Value, &[&str]); 7] = [
            (json!({}), &[]),
            (
                json!({ "Constraints": [constraint("", "distinct_hosts", "true")] }),
                &["${node.unique.id} != a"],
            ),
            (racks(""), &["${meta.rack} != 1"]),
            (racks("2"), &[]),
            (disk("data"), &["${node.unique.id} set_contains_any b,c"]),
            (disk("unschedulable"), &["${node.unique.id} set_contains_any none"]),
            (disk("missing"), &["${node.unique.id} set_contains_any none"]),
        ];
        for (group, expected) in cases {
            assert_eq!(added(group), expected);
        }
    }
}
