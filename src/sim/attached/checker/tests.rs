//! Each violation, beside the nearest story that is allowed.

use super::*;
use crate::{
    api::attach::{Action, NodeState, Phase},
    sim::{
        attached::{
            cluster::{Alloc, Attachment, Node},
            event::DrainOrder,
            scenario::VolumeKind,
        },
        scenario::Kind,
    },
};

/// A synced engine. The group `db` has the healthy `db-a`, `db-b` and `db-c`, and `a` and `b` are cordoned and draining.
struct Story {
    checker: Checker,
    now: Duration,
    counter: u64,
    broken: Option<&'static str>,
}

fn db() -> GroupSpec {
    GroupSpec { name: "db".into(), count: 3, ..GroupSpec::default() }
}

fn other(kind: Kind) -> GroupSpec {
    GroupSpec { name: "other".into(), kind, ..GroupSpec::default() }
}

fn alloc(group: GroupSpec, node: &str) -> Alloc {
    let id = format!("{}-{node}", group.name);
    Alloc {
        life: id.bytes().map(u32::from).sum(),
        id: id.into(),
        group: Arc::new(group),
        index: 0,
        node: node.into(),
        phase: Phase::Running,
        healthy: Some(true),
        replaces: None,
    }
}

fn running(alloc: Alloc) -> Fact {
    Fact::Alloc(alloc.id.clone(), Some(alloc))
}

fn unhealthy(node: &str) -> Fact {
    running(Alloc { healthy: Some(false), ..alloc(db(), node) })
}

fn gone(id: &str) -> Fact {
    Fact::Alloc(id.into(), None)
}

fn cordoned(id: &str, state: NodeState) -> Fact {
    Fact::Node(id.into(), Node { state, is_schedulable: false })
}

fn open(id: &str) -> Fact {
    Fact::Node(id.into(), Node { state: NodeState::Up, is_schedulable: true })
}

fn disk_on(node: &str) -> Mount {
    Mount { volume: "disk".into(), node: node.into() }
}

fn attached(kind: VolumeKind) -> Fact {
    let Alloc { id, life, .. } = alloc(db(), "a");
    Fact::Attachment(disk_on("a"), Some(Attachment { alloc: id, life, kind }))
}

fn moving(group: &str, node: &str) -> ActionKind {
    ActionKind::Move { allocation: format!("{group}-{node}"), node: node.into() }
}

fn stopping(group: &str, node: &str) -> ActionKind {
    ActionKind::Stop { allocation: format!("{group}-{node}"), node: node.into() }
}

fn releasing() -> ActionKind {
    ActionKind::ReleaseClaim { volume: "disk".into(), node: "a".into() }
}

impl Story {
    fn new() -> Self {
        let checker = Checker::new(vec![Arc::new(db())]);
        let mut story = Self { checker, now: Duration::ZERO, counter: 0, broken: None };
        story.event(Event::EngineStarted { term: 1 });
        story.event(Event::Synced { version: 0, listing: Arc::default() });
        for node in ["a", "b", "c"] {
            story.tell(open(node)).tell(running(alloc(db(), node)));
        }
        for node in ["a", "b"] {
            story.order(node, Some(DrainOrder::default())).tell(cordoned(node, NodeState::Up));
        }
        story
    }

    /// Each event has an instant of its own.
    fn event(&mut self, event: Event) -> &mut Self {
        self.now += Duration::from_secs(1);
        let verdict = self.checker.check(self.now, &event);
        self.broken = self.broken.or(verdict.err().map(|violation| violation.promise));
        self
    }

    fn happen(&mut self, fact: Fact) -> &mut Self {
        self.counter += 1;
        self.event(Event::Changed { version: self.counter, fact })
    }

    fn tell(&mut self, fact: Fact) -> &mut Self {
        self.happen(fact.clone());
        self.event(Event::Reported { version: self.counter, fact })
    }

    fn order(&mut self, node: &str, order: Option<DrainOrder>) -> &mut Self {
        self.event(Event::Ordered { node: node.into(), order })
    }

    fn deadline(&mut self, seconds: u64, order: DrainOrder) -> &mut Self {
        self.order("a", Some(DrainOrder { force_from: Some(Duration::from_secs(seconds)), ..order }))
    }

    fn call(&mut self, kind: ActionKind) -> Call {
        self.counter += 1;
        Call {
            number: self.counter,
            action: Action { id: self.counter.to_string(), term: 1, is_forced: false, kind },
        }
    }

    fn ask(&mut self, kind: ActionKind) -> &mut Self {
        let call = self.call(kind);
        self.event(Event::Asked(call))
    }

    fn force(&mut self, kind: ActionKind) -> &mut Self {
        let mut call = self.call(kind);
        call.action.is_forced = true;
        self.event(Event::Asked(call))
    }

    fn handle(&mut self, kind: ActionKind, outcome: Outcome) -> &mut Self {
        let call = self.call(kind);
        self.event(Event::Asked(call.clone())).event(Event::Handled(call, outcome))
    }

    fn see(&mut self, state: DrainState, reason: Option<&str>) -> &mut Self {
        self.event(Event::DrainSeen { node: "a".into(), state, reason: reason.map(String::from) })
    }

    fn wait_a_minute(&mut self) -> &mut Self {
        self.now += Duration::from_secs(60);
        self.event(Event::Answered { call: 0, answer: "none" })
    }

    fn back_in_service(&mut self) -> &mut Self {
        self.order("a", None).tell(open("a")).order("b", None).tell(open("b"))
    }

    fn rest(&mut self) -> &mut Self {
        let verdict = self.checker.check_rest(self.now, Duration::from_secs(10));
        self.broken = self.broken.or(verdict.err().map(|violation| violation.promise));
        self
    }

    #[track_caller]
    fn holds(&self) {
        assert_eq!(self.broken, None);
    }

    #[track_caller]
    fn breaks(&self, promise: &str) {
        assert_eq!(self.broken, Some(promise));
    }
}

#[test]
fn a_move_spends_the_budget_before_any_report_unless_nothing_can_come_of_it() {
    Story::new().ask(moving("db", "a")).ask(moving("db", "b")).breaks("budget");
    Story::new().handle(moving("db", "a"), Outcome::CarriedOut).ask(moving("db", "b")).breaks("budget");
    Story::new().handle(moving("db", "a"), Outcome::Refused).ask(moving("db", "b")).holds();
    Story::new().ask(moving("db", "a")).ask(moving("db", "a")).holds();
}

#[test]
fn a_failure_counts_against_the_budget_once_it_is_reported() {
    Story::new().happen(unhealthy("c")).ask(moving("db", "a")).holds();
    Story::new().tell(unhealthy("c")).ask(moving("db", "a")).breaks("budget");
    Story::new().tell(cordoned("c", NodeState::Down)).ask(moving("db", "a")).breaks("budget");
    Story::new().tell(unhealthy("c")).tell(unhealthy("a")).ask(moving("db", "a")).holds();
}

#[test]
fn an_old_report_excuses_nothing() {
    let old = Event::Reported { version: 1, fact: running(alloc(db(), "c")) };
    Story::new().tell(unhealthy("c")).event(old).ask(moving("db", "a")).breaks("budget");
}

#[test]
fn only_a_deadline_that_has_passed_overrides_the_budget() {
    let single = DrainOrder::default();
    let fleet = DrainOrder { keeps_budgets: true, ..single };
    Story::new().force(moving("db", "a")).breaks("budget");
    Story::new().deadline(1000, single).force(moving("db", "a")).breaks("budget");
    Story::new().deadline(0, single).tell(unhealthy("c")).force(moving("db", "a")).holds();
    Story::new().deadline(0, fleet).tell(unhealthy("c")).force(moving("db", "a")).breaks("budget");
}

#[test]
fn nothing_is_called_between_a_break_or_a_start_and_the_sync() {
    let cordon = || ActionKind::Cordon { node: "a".into() };
    Story::new().ask(cordon()).holds();
    Story::new().event(Event::FeedBroken).ask(cordon()).breaks("sync-first");
    Story::new().event(Event::EngineStarted { term: 1 }).ask(cordon()).breaks("sync-first");
    Story::new().event(Event::FeedBroken).event(Event::Inspected { node: "a".into() }).breaks("sync-first");
}

#[test]
fn an_action_has_the_present_term_and_an_id_of_its_own() {
    Story::new().event(Event::EngineStarted { term: 2 }).ask(moving("db", "a")).breaks("identity");
    let mut story = Story::new();
    story.ask(moving("db", "a"));
    story.counter -= 1;
    story.ask(ActionKind::Cordon { node: "a".into() }).breaks("identity");
}

#[test]
fn work_that_nobody_drains_is_left_alone() {
    let ignoring = DrainOrder { ignores_system: true, ..DrainOrder::default() };
    let system = running(alloc(other(Kind::System), "a"));
    Story::new().ask(moving("db", "c")).breaks("unasked");
    Story::new().order("a", None).ask(moving("db", "a")).breaks("unasked");
    Story::new().tell(gone("db-a")).ask(moving("db", "a")).breaks("unasked");
    Story::new().order("a", Some(ignoring)).tell(system).ask(stopping("other", "a")).breaks("unasked");
}

#[test]
fn the_cordon_comes_first_then_work_by_its_order_then_volumes_then_system_work() {
    let later = || running(alloc(GroupSpec { drain_order: 1, ..other(Kind::Service) }, "a"));
    let system = || running(alloc(other(Kind::System), "a"));
    let disk = attached(VolumeKind::NeedsFence);
    Story::new().tell(open("a")).ask(moving("db", "a")).breaks("order");
    Story::new().tell(later()).ask(moving("other", "a")).breaks("order");
    Story::new().tell(later()).tell(gone("db-a")).ask(moving("other", "a")).holds();
    Story::new().tell(system()).ask(stopping("other", "a")).breaks("order");
    Story::new().tell(system()).tell(gone("db-a")).tell(disk).ask(stopping("other", "a")).breaks("order");
    Story::new().tell(system()).tell(gone("db-a")).ask(stopping("other", "a")).holds();
    Story::new().tell(running(alloc(other(Kind::Batch), "a"))).ask(stopping("other", "a")).breaks("order");
}

#[test]
fn a_start_first_allocation_stops_only_for_a_healthy_replacement() {
    let group = || GroupSpec { start_first: true, ..other(Kind::Service) };
    let old = || running(alloc(group(), "a"));
    let new = |healthy| running(Alloc { healthy, replaces: Some("other-a".into()), ..alloc(group(), "c") });
    Story::new().tell(old()).ask(moving("other", "a")).breaks("order");
    Story::new().tell(old()).ask(stopping("other", "a")).breaks("lost-move");
    Story::new().tell(old()).tell(new(None)).ask(stopping("other", "a")).breaks("order");
    Story::new().tell(old()).tell(new(Some(true))).ask(stopping("other", "a")).holds();
}

#[test]
fn a_lost_node_is_fenced_then_its_claim_is_released_then_its_work_is_replaced() {
    let with_disk = |kind, state| {
        let mut story = Story::new();
        story.tell(attached(kind)).tell(cordoned("a", state));
        story
    };
    let fence = || ActionKind::Fence { node: "a".into() };
    let detached = Fact::Attachment(disk_on("a"), None);
    with_disk(VolumeKind::NeedsFence, NodeState::Up).ask(fence()).breaks("unasked");
    with_disk(VolumeKind::DetachFences, NodeState::Down).ask(fence()).breaks("unasked");
    with_disk(VolumeKind::NeedsFence, NodeState::Down).ask(fence()).ask(releasing()).breaks("one-writer");
    with_disk(VolumeKind::NeedsFence, NodeState::Down)
        .tell(gone("db-a"))
        .ask(releasing())
        .breaks("one-writer");
    with_disk(VolumeKind::DetachFences, NodeState::Down).ask(releasing()).holds();
    with_disk(VolumeKind::NeedsFence, NodeState::Off).force(moving("db", "a")).breaks("order");
    with_disk(VolumeKind::NeedsFence, NodeState::Off)
        .ask(releasing())
        .tell(detached)
        .force(moving("db", "a"))
        .holds();
}

#[test]
fn a_live_nodes_claim_is_released_only_once_its_allocation_has_ended() {
    let disk = || attached(VolumeKind::NeedsFence);
    Story::new().tell(disk()).ask(releasing()).breaks("one-writer");
    Story::new().tell(disk()).happen(gone("db-a")).ask(releasing()).holds();
}

#[test]
fn a_volume_has_one_writer() {
    let began = |node| Event::BeganWriting(disk_on(node));
    Story::new().event(began("a")).event(began("b")).breaks("one-writer");
    Story::new().event(began("a")).event(Event::StoppedWriting(disk_on("a"))).event(began("b")).holds();
}

#[test]
fn a_drained_node_is_truly_empty_and_cordoned_whatever_was_reported() {
    let unreported = [running(alloc(other(Kind::System), "a")), attached(VolumeKind::NeedsFence), open("a")];
    for fact in unreported {
        Story::new()
            .tell(gone("db-a"))
            .happen(fact)
            .see(DrainState::Drained, None)
            .breaks("complete-means-empty");
    }
    Story::new().tell(gone("db-a")).see(DrainState::Drained, None).holds();
}

#[test]
fn a_drain_that_waits_gives_a_reason() {
    Story::new().see(DrainState::Draining, None).wait_a_minute().breaks("progress");
    Story::new().see(DrainState::Draining, Some("no room")).wait_a_minute().holds();
}

#[test]
fn a_cluster_is_at_rest_only_with_nothing_left_to_do() {
    let surplus = running(alloc(db(), "d"));
    Story::new().back_in_service().rest().holds();
    Story::new().see(DrainState::Draining, Some("no room")).rest().breaks("progress");
    Story::new().see(DrainState::Failed, Some("cancelled")).rest().breaks("progress");
    Story::new().back_in_service().tell(cordoned("a", NodeState::Up)).rest().breaks("progress");
    Story::new().back_in_service().ask(ActionKind::Uncordon { node: "a".into() }).rest().breaks("progress");
    Story::new().back_in_service().tell(gone("db-a")).rest().breaks("lost-move");
    Story::new().back_in_service().tell(open("d")).tell(surplus).rest().breaks("lost-move");
    let lost = Fact::Node("a".into(), Node { state: NodeState::Off, is_schedulable: true });
    Story::new().back_in_service().tell(lost).rest().breaks("progress");
    Story::new().event(Event::EngineFault("its resync has found work".into())).breaks("progress");
}
