//! A host that cordons by itself, and otherwise only notes what it is asked and answers as it is told.

pub use std::time::Duration;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

pub use unmoor::{
    Builder, Drain, DrainState, Engine, ErrorKind,
    attach::{
        Action, ActionKind, Allocation, Answer, Attachment, BoxError, Group, MemoryStore, Node, NodeState,
        Observation, Orchestrator, Phase,
    },
};

#[derive(Clone)]
pub enum Reply {
    Say(Answer),
    Fail,
    Panic,
    Hang,
}

#[derive(Clone, Default)]
pub struct Host(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    engine: Option<Engine>,
    objects: BTreeMap<String, Observation>,
    /// By node.
    labels: BTreeMap<String, BTreeMap<String, String>>,
    cordoned: BTreeSet<String>,
    actions: Vec<Action>,
    /// By the action's text. The rest is accepted.
    replies: BTreeMap<String, Reply>,
}

pub fn text(action: &Action) -> String {
    let text = match &action.kind {
        ActionKind::Cordon { node } => format!("cordon {node}"),
        ActionKind::Uncordon { node } => format!("uncordon {node}"),
        ActionKind::Move { allocation, .. } => format!("move {allocation}"),
        ActionKind::StartReplacement { allocation, .. } => format!("replace {allocation}"),
        ActionKind::Stop { allocation, .. } => format!("stop {allocation}"),
        ActionKind::Fence { node } => format!("fence {node}"),
        ActionKind::ReleaseClaim { volume, .. } => format!("release {volume}"),
        other => panic!("{other:?}"),
    };
    if action.is_forced { format!("{text}!") } else { text }
}

pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds) + Duration::from_millis(1)).await;
}

pub fn within(seconds: u64, node: &str) -> Drain {
    let mut drain = Drain::nodes([node]);
    drain.deadline = Some(Duration::from_secs(seconds));
    drain
}

pub fn state(engine: &Engine, node: &str) -> DrainState {
    engine.drain_progress(node).unwrap().state
}

pub const NOTHING: [&str; 0] = [];

impl Host {
    /// The nodes `a` to `e`, and the group `db`, with the healthy `db-a`, `db-b` and `db-c`.
    pub fn with_database() -> Self {
        let host = Self::with_nodes();
        host.put("db", Group::service("db", 3));
        for node in ["a", "b", "c"] {
            host.start("db", node);
        }
        host
    }

    pub fn with_nodes() -> Self {
        let host = Self::default();
        for node in ["a", "b", "c", "d", "e"] {
            host.put(node, Node::new(node));
        }
        host
    }

    /// Runs `body` with a synced engine.
    pub async fn run(&self, config: &str, body: impl AsyncFnOnce(Engine)) {
        self.run_unsynced(Engine::builder(config.parse().unwrap()), async |engine| {
            engine.sync(self.everything()).await.unwrap();
            body(engine).await;
        })
        .await;
    }

    pub async fn run_unsynced(&self, builder: Builder, body: impl AsyncFnOnce(Engine)) {
        let run = async |engine: Engine| {
            self.connect(Some(engine.clone()));
            body(engine.clone()).await;
            self.connect(None);
            for actor in engine.health().actors {
                assert_eq!((actor.restarts, actor.resync_found), (0, 0), "{actor:?}");
            }
        };
        builder.attach(self.clone()).test(1, run).await.unwrap();
    }

    pub fn connect(&self, engine: Option<Engine>) {
        self.0.lock().unwrap().engine = engine;
    }

    pub fn everything(&self) -> Vec<Observation> {
        self.0.lock().unwrap().objects.values().cloned().collect()
    }

    /// Changes the truth, and does not tell the engine.
    pub fn put_silently(&self, key: &str, object: impl Into<Observation>) {
        self.0.lock().unwrap().objects.insert(key.into(), object.into());
    }

    pub fn put(&self, key: &str, object: impl Into<Observation>) {
        let object = object.into();
        self.put_silently(key, object.clone());
        self.report(object);
    }

    pub fn remove_silently(&self, key: &str) {
        self.0.lock().unwrap().objects.remove(key).unwrap();
    }

    fn report(&self, observation: Observation) {
        if let Some(engine) = &self.0.lock().unwrap().engine {
            engine.observe(observation).unwrap();
        }
    }

    /// Sets or removes a label of a node that is up, and adds the node if need be.
    pub fn label(&self, node: &str, key: &str, value: Option<&str>) {
        let mut contents = self.0.lock().unwrap();
        let labels = contents.labels.entry(node.into()).or_default();
        match value {
            Some(value) => labels.insert(key.into(), value.into()),
            None => labels.remove(key),
        };
        let is_schedulable = !contents.cordoned.contains(node);
        drop(contents);
        self.set_schedulable(node, is_schedulable);
    }

    fn set_schedulable(&self, id: &str, is_schedulable: bool) {
        let mut contents = self.0.lock().unwrap();
        contents.cordoned.retain(|other| other != id);
        if !is_schedulable {
            contents.cordoned.insert(id.into());
        }
        let labels = contents.labels.get(id).cloned().unwrap_or_default();
        drop(contents);
        let node = Node::new(id).schedulable(is_schedulable);
        self.put(id, labels.into_iter().fold(node, |node, (key, value)| node.label(key, value)));
    }

    /// Starts a healthy allocation named `GROUP-NODE`.
    pub fn start(&self, group: &str, node: &str) {
        self.set_health(group, node, Some(true));
    }

    pub fn set_health(&self, group: &str, node: &str, healthy: Option<bool>) {
        let id = format!("{group}-{node}");
        self.put(&id, Allocation::new(&id, group, node).healthy(healthy));
    }

    pub fn end(&self, allocation: &str) {
        self.remove_silently(allocation);
        self.report(Observation::allocation_gone(allocation));
    }

    pub fn detach(&self, volume: &str, node: &str) {
        self.remove_silently(volume);
        self.report(Observation::attachment_gone(volume, node));
    }

    pub fn reply(&self, action: &str, reply: Reply) {
        self.0.lock().unwrap().replies.insert(action.into(), reply);
    }

    pub fn answer(&self, action: &str, answer: Answer) {
        self.reply(action, Reply::Say(answer));
    }

    pub fn forget_replies(&self) {
        self.0.lock().unwrap().replies.clear();
    }

    pub fn take_actions(&self) -> Vec<Action> {
        std::mem::take(&mut self.0.lock().unwrap().actions)
    }

    /// The IDs of that action since the actions were last taken, each once.
    pub fn take_ids(&self, action: &str) -> Vec<String> {
        let mut ids: Vec<String> =
            self.take_actions().into_iter().filter(|it| text(it) == action).map(|it| it.id).collect();
        ids.dedup();
        ids
    }

    /// Lets that time pass, and returns what was asked since the last call: sorted, each once, with `!` if forced.
    pub async fn asked_after(&self, seconds: u64) -> Vec<String> {
        pass(seconds).await;
        let mut asked: Vec<String> = self.take_actions().iter().map(text).collect();
        asked.sort();
        asked.dedup();
        asked
    }
}

impl Orchestrator for Host {
    async fn perform(&self, action: Action) -> Result<Answer, BoxError> {
        self.0.lock().unwrap().actions.push(action.clone());
        let reply = self.0.lock().unwrap().replies.get(&text(&action)).cloned();
        match (reply, action.kind) {
            (Some(Reply::Say(answer)), _) => return Ok(answer),
            (Some(Reply::Fail), _) => return Err("the database is away".into()),
            (Some(Reply::Panic), _) => std::panic::resume_unwind(Box::new("a bug of the host's")),
            (Some(Reply::Hang), _) => std::future::pending().await,
            (None, ActionKind::Cordon { node }) => self.set_schedulable(&node, false),
            (None, ActionKind::Uncordon { node }) => self.set_schedulable(&node, true),
            (None, _) => {}
        }
        Ok(Answer::accepted())
    }

    async fn inspect(&self, _: &str) -> Result<Vec<Observation>, BoxError> {
        Ok(self.everything())
    }
}
