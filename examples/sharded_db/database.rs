//! The control plane of a sharded database, with simulated servers. It has its own placement and elections.
//!
//! It does what it is told, even if that is unsafe, and keeps a list of the rules that it was made to break.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{sync::mpsc, time::sleep};

pub const REPLICAS: u32 = 3;
/// A shard with fewer healthy replicas takes no writes.
const QUORUM: usize = 2;
const REPLICAS_PER_SERVER: usize = 6;

pub const HANDOVER_TIME: Duration = Duration::from_millis(30);
/// How long a replica serves on after it is told to go. Nothing in the records shows that it is going.
const RETIRE_TIME: Duration = Duration::from_millis(40);
const CATCH_UP_TIME: Duration = Duration::from_millis(200);
const UPGRADE_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub name: String,
    pub rack: String,
    pub is_reachable: bool,
    /// Whether it takes new replicas.
    pub is_open: bool,
    pub is_upgraded: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub id: String,
    pub shard: String,
    pub server: String,
    pub is_in_sync: bool,
}

/// An entry of the catalog, or a change to it.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Server(Server),
    Shard(String),
    Replica(Replica),
    ReplicaDropped(String),
}

/// The catalog at one moment, and every change since, in order.
pub struct Watch {
    pub records: Vec<Record>,
    pub changes: mpsc::UnboundedReceiver<Record>,
}

#[derive(Clone, Debug, Default)]
pub struct Audit {
    pub relocations: usize,
    pub handovers: usize,
    pub violations: Vec<String>,
}

#[derive(Debug)]
pub struct NoRoom;

pub struct Layout {
    pub racks: &'static [&'static str],
    pub servers_per_rack: usize,
    pub shards: usize,
}

/// Clones share one database.
#[derive(Clone)]
pub struct Database(Arc<Mutex<Catalog>>);

impl Database {
    /// A database that is already running, with every replica in sync.
    pub fn new(layout: &Layout) -> Result<Self, NoRoom> {
        let mut catalog = Catalog::default();
        for rack in layout.racks {
            for number in 1..=layout.servers_per_rack {
                let name = format!("{rack}{number}");
                let rack = rack.to_string();
                let server = Server { name, rack, is_reachable: true, is_open: true, is_upgraded: false };
                catalog.servers.insert(server.name.clone(), server);
            }
        }
        for number in 1..=layout.shards {
            let shard = format!("shard-{number}");
            for _ in 0..REPLICAS {
                let id = catalog.add_replica(&shard, None)?;
                catalog.edit_replica(&id, |replica| replica.is_in_sync = true);
            }
            catalog.elect(&shard);
        }
        Ok(Self(Arc::new(Mutex::new(catalog))))
    }

    pub fn records(&self) -> Vec<Record> {
        self.catalog().records()
    }

    pub fn watch(&self) -> Watch {
        let mut catalog = self.catalog();
        let (sender, changes) = mpsc::unbounded_channel();
        catalog.watchers.push(sender);
        Watch { records: catalog.records(), changes }
    }

    pub fn audit(&self) -> Audit {
        self.catalog().audit.clone()
    }

    pub fn servers(&self) -> Vec<Server> {
        self.catalog().servers.values().cloned().collect()
    }

    pub fn replicas_on(&self, server: &str) -> Vec<Replica> {
        self.catalog().replicas_on(server).cloned().collect()
    }

    pub fn is_leader(&self, replica: &str) -> bool {
        self.catalog().is_leader(replica)
    }

    /// Waits until every shard has exactly its three replicas, all healthy.
    pub async fn fully_replicated(&self) {
        let mut changes = self.watch().changes;
        while !self.catalog().is_fully_replicated() {
            changes.recv().await;
        }
    }

    pub fn open(&self, server: &str) {
        self.catalog().edit_server(server, |server| server.is_open = true);
    }

    pub fn close(&self, server: &str) {
        self.catalog().edit_server(server, |server| server.is_open = false);
    }

    /// Begins to hand the shard over to a follower.
    pub fn transfer_leadership(&self, leader: &str) {
        let leader = leader.to_string();
        self.after(HANDOVER_TIME, move |catalog| {
            if catalog.is_leader(&leader) {
                catalog.elect(&catalog.replicas[&leader].shard.clone());
                catalog.audit.handovers += 1;
            }
        });
    }

    /// Begins to replace the replica with one on another server. A repeat does nothing.
    pub fn relocate(&self, id: &str) -> Result<(), NoRoom> {
        let mut catalog = self.catalog();
        let Some(old) = catalog.replicas.get(id).cloned() else { return Ok(()) };
        if catalog.retiring.contains(id) {
            return Ok(());
        }
        let new = catalog.add_replica(&old.shard, Some(&old))?;
        catalog.retiring.insert(old.id.clone());
        catalog.audit.relocations += 1;
        self.after(RETIRE_TIME, move |catalog| catalog.drop_replica(&old.id));
        self.catch_up(new, CATCH_UP_TIME);
        Ok(())
    }

    /// Restarts the server with the new release. That goes on even if the caller stops waiting.
    pub async fn upgrade(&self, server: &str) {
        let mut changes = self.watch().changes;
        self.begin_upgrade(server);
        while !self.catalog().servers[server].is_upgraded {
            changes.recv().await;
        }
    }

    fn begin_upgrade(&self, name: &str) {
        let mut catalog = self.catalog();
        if catalog.servers[name].is_upgraded {
            return;
        }
        if catalog.replicas_on(name).next().is_some() {
            catalog.audit.violations.push(format!("{name} was restarted with replicas on it"));
        }
        catalog.edit_server(name, |server| server.is_reachable = false);
        let name = name.to_string();
        self.after(UPGRADE_TIME, move |catalog| {
            catalog.edit_server(&name, |server| {
                server.is_reachable = true;
                server.is_upgraded = true;
            });
        });
    }

    /// A fault: the server dies for good. Its shards elect other leaders, but nothing replaces its replicas.
    pub fn crash(&self, server: &str) {
        let mut catalog = self.catalog();
        catalog.edit_server(server, |server| server.is_reachable = false);
        let replicas: Vec<Replica> = catalog.replicas_on(server).cloned().collect();
        for replica in replicas {
            if catalog.is_leader(&replica.id) {
                catalog.elect(&replica.shard);
            }
        }
    }

    /// A fault: a follower of the shard, on another server than `spared`, is out of sync for that long.
    pub fn lag(&self, shard: &str, spared: &str, time: Duration) {
        let mut catalog = self.catalog();
        let follower =
            catalog.replicas_of(shard).find(|it| it.server != spared && !catalog.is_leader(&it.id));
        let Some(id) = follower.map(|follower| follower.id.clone()) else { return };
        catalog.edit_replica(&id, |replica| replica.is_in_sync = false);
        self.catch_up(id, time);
    }

    fn catch_up(&self, id: String, time: Duration) {
        self.after(time, move |catalog| catalog.edit_replica(&id, |replica| replica.is_in_sync = true));
    }

    fn after(&self, delay: Duration, change: impl FnOnce(&mut Catalog) + Send + 'static) {
        let database = self.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            change(&mut database.catalog());
        });
    }

    fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct Catalog {
    servers: BTreeMap<String, Server>,
    replicas: BTreeMap<String, Replica>,
    /// The leading replica of each shard.
    leaders: BTreeMap<String, String>,
    retiring: BTreeSet<String>,
    replicas_made: usize,
    watchers: Vec<mpsc::UnboundedSender<Record>>,
    audit: Audit,
}

impl Catalog {
    fn records(&self) -> Vec<Record> {
        let servers = self.servers.values().cloned().map(Record::Server);
        let shards = self.leaders.keys().cloned().map(Record::Shard);
        let replicas = self.replicas.values().cloned().map(Record::Replica);
        servers.chain(shards).chain(replicas).collect()
    }

    fn replicas_on(&self, server: &str) -> impl Iterator<Item = &Replica> {
        self.replicas.values().filter(move |replica| replica.server == server)
    }

    fn replicas_of(&self, shard: &str) -> impl Iterator<Item = &Replica> {
        self.replicas.values().filter(move |replica| replica.shard == shard)
    }

    fn is_leader(&self, replica: &str) -> bool {
        self.leaders.values().any(|leader| leader == replica)
    }

    fn is_healthy(&self, replica: &Replica) -> bool {
        replica.is_in_sync && self.servers[&replica.server].is_reachable
    }

    fn is_fully_replicated(&self) -> bool {
        let is_complete = |shard: &String| self.replicas_of(shard).count() == REPLICAS as usize;
        self.leaders.keys().all(is_complete) && self.replicas.values().all(|replica| self.is_healthy(replica))
    }

    /// Places a replica on the emptiest open server in a rack that the shard's other replicas do not use.
    fn add_replica(&mut self, shard: &str, replaced: Option<&Replica>) -> Result<String, NoRoom> {
        let used_racks: BTreeSet<&String> = self
            .replicas_of(shard)
            .filter(|other| Some(*other) != replaced && !self.retiring.contains(&other.id))
            .map(|other| &self.servers[&other.server].rack)
            .collect();
        let load = |server: &Server| self.replicas_on(&server.name).count();
        let server = self
            .servers
            .values()
            .filter(|server| server.is_open && server.is_reachable)
            .filter(|server| !used_racks.contains(&server.rack))
            .filter(|server| load(server) < REPLICAS_PER_SERVER)
            .min_by_key(|server| load(server))
            .ok_or(NoRoom)?;
        self.replicas_made += 1;
        let id = format!("{shard}/r{}", self.replicas_made);
        let replica =
            Replica { id: id.clone(), shard: shard.into(), server: server.name.clone(), is_in_sync: false };
        self.replicas.insert(id.clone(), replica.clone());
        self.publish(&Record::Replica(replica));
        Ok(id)
    }

    fn drop_replica(&mut self, id: &str) {
        let Some(replica) = self.replicas.remove(id) else { return };
        self.retiring.remove(id);
        if self.is_leader(id) {
            self.audit.violations.push(format!("{id} was removed while it led its shard"));
        }
        let healthy = self.replicas_of(&replica.shard).filter(|other| self.is_healthy(other)).count();
        if self.is_healthy(&replica) && healthy < QUORUM {
            self.audit.violations.push(format!("removing {id} left its shard {healthy} healthy replicas"));
        }
        self.publish(&Record::ReplicaDropped(replica.id));
    }

    /// Makes a healthy follower the leader, if there is one, on the server that leads the fewest shards.
    fn elect(&mut self, shard: &str) {
        let shards_led = |server: &str| self.replicas_on(server).filter(|it| self.is_leader(&it.id)).count();
        let winner = self
            .replicas_of(shard)
            .filter(|replica| self.is_healthy(replica))
            .filter(|replica| !self.is_leader(&replica.id) && !self.retiring.contains(&replica.id))
            .min_by_key(|replica| shards_led(&replica.server));
        if let Some(winner) = winner {
            self.leaders.insert(shard.into(), winner.id.clone());
        }
    }

    fn edit_server(&mut self, name: &str, edit: impl FnOnce(&mut Server)) {
        let Some(server) = self.servers.get_mut(name) else { return };
        edit(server);
        let record = Record::Server(server.clone());
        self.publish(&record);
    }

    fn edit_replica(&mut self, id: &str, edit: impl FnOnce(&mut Replica)) {
        let Some(replica) = self.replicas.get_mut(id) else { return };
        edit(replica);
        let record = Record::Replica(replica.clone());
        self.publish(&record);
    }

    fn publish(&mut self, record: &Record) {
        self.watchers.retain(|watcher| watcher.send(record.clone()).is_ok());
    }
}
