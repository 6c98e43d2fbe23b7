//! A host that uses typed calls alone.

use std::process::Command;

use unmoor::{
    Drain, DrainState, Engine, ErrorKind, Event, Events, FleetStatus, Group, Job, JobKind, Liveness, Node,
    Outcome, Report, Step, Volume,
};

use crate::support::*;

/// A controller that does all it is asked.
struct AlwaysOkController;

impl unmoor::Nodes for AlwaysOkController {
    fn controllers(&self) -> Vec<unmoor::Controller> {
        let mut controller = unmoor::Controller::default();
        controller.plugin_id = "disks".into();
        controller.capabilities = vec!["attach".into()];
        vec![controller]
    }

    fn call(&self, _: unmoor::StorageCall) -> Option<unmoor::PendingAnswer> {
        Some(Box::pin(async { unmoor::StorageAnswer::new("OK", "") }))
    }
}

fn in_memory() -> Engine {
    Engine::start("[store]\nkind = 'memory'".parse().unwrap(), "unused").unwrap()
}

async fn next<T>(events: &mut Events, pick: impl Fn(Event) -> Option<T>) -> T {
    let found = async {
        loop {
            if let Some(found) = pick(events.next().await.unwrap()) {
                return found;
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), found).await.unwrap()
}

async fn placed(events: &mut Events) -> (String, String) {
    next(
        events,
        |event| if let Event::Placed { alloc, node, .. } = event { Some((alloc, node)) } else { None },
    )
    .await
}

#[tokio::test]
async fn a_single_allocation_moves_start_first_in_a_fleet_drain() {
    let engine = in_memory();
    let other = in_memory();
    let mut events = engine.events();
    engine.register_node(Node::new("a", 1000, 1000)).await.unwrap();
    let mut group = Group::new("main", 1, ["serve", "--fast"]);
    group.start_first = true;
    engine.run_job(Job::new("web", JobKind::Service, [group])).await.unwrap();
    let (old, _) = placed(&mut events).await;
    let (list, index) = engine.assignments("a", 0).await.unwrap();
    assert_eq!((&list[0].id, list[0].command.join(" ")), (&old, "serve --fast".into()));
    engine.report("a", &[(&old, Report::Healthy)]).await.unwrap();
    engine.register_node(Node::new("b", 1000, 1000)).await.unwrap();
    assert_eq!(other.heartbeat("a").await.unwrap_err().kind(), ErrorKind::NotFound);

    let mut drain = Drain::nodes(["a"]);
    drain.has_step = true;
    let forecast = engine.forecast(&drain).unwrap();
    assert_eq!((forecast.moves[0].outcome, forecast.moves[0].is_outage), (Outcome::Moved, false));
    assert_eq!(forecast.takes, Some(Duration::from_secs(10)));
    let fleet = engine.drain(&drain).await.unwrap().fleet_drain.unwrap();
    let (new, node) = placed(&mut events).await;
    let why = engine.explain_node("a").unwrap().remove(0);
    assert_eq!(
        [&*node, &why.code, &why.root().code, &why.root().id],
        ["b", "handing-over", "not-yet-healthy", &new]
    );

    engine.report("b", &[(&new, Report::Healthy)]).await.unwrap();
    next(&mut events, |event| matches!(event, Event::Stopping { .. }).then_some(())).await;
    assert!(!engine.assignments("a", index).await.unwrap().0[0].should_run);
    engine.report("a", &[(&old, Report::Complete)]).await.unwrap();
    assert_eq!(engine.drain_ended("a").await.unwrap().state, DrainState::Drained);
    until("the step to be due", || engine.fleet_drains().unwrap()[0].out[0].state == DrainState::Drained);
    for step in [Step::Begun, Step::Done] {
        engine.fleet_step(&fleet, "a", step).await.unwrap();
    }
    assert_eq!(engine.fleet_drains().unwrap()[0].status, FleetStatus::Complete);
    assert_eq!(engine.drain_progress("a").unwrap().state, DrainState::InService);
    let running: Vec<_> =
        engine.allocations("web").unwrap().into_iter().filter(|it| !it.has_ended).map(|it| it.node).collect();
    assert_eq!((engine.jobs().unwrap(), running), (vec!["web".into()], vec!["b".into()]));
    engine.fence("a", "gone").await.unwrap();
    let down: Vec<_> = engine
        .nodes()
        .unwrap()
        .into_iter()
        .filter(|it| it.liveness == Liveness::Down)
        .map(|it| it.name)
        .collect();
    assert_eq!(down, ["a"]);
    drop(engine);
    while events.next().await.is_some() {}
}

#[tokio::test]
async fn a_host_frees_the_claim_of_a_lost_node_by_an_override() {
    for is_forced in [false, true] {
        let config = "store.kind = 'memory'\nvolumes.lost.release = 'manual'\nheartbeat = { min_ttl = '1s', grace = '1s' }";
        let engine =
            Engine::builder(config.parse().unwrap()).nodes(AlwaysOkController).start("unused").unwrap();
        let mut events = engine.events();
        let mut node = Node::new("a", 1000, 1000);
        node.plugins.insert("disks".into(), "i-1".into());
        engine.register_node(node).await.unwrap();
        engine.register_volume(Volume::new("data", "disks", "vol-1")).await.unwrap();
        let mut group = Group::new("main", 1, ["db"]);
        group.volumes.push("data".into());
        engine.run_job(Job::new("db", JobKind::Service, [group])).await.unwrap();
        engine.claim("a", &placed(&mut events).await.0, "data").await.unwrap();
        next(&mut events, |event| matches!(event, Event::NodeLost { is_down: true, .. }).then_some(())).await;
        assert_eq!(engine.explain_volume("data").unwrap()[0].code, "claim-manual");
        assert_eq!(engine.deregister_volume("data").await.unwrap_err().kind(), ErrorKind::Conflict);
        if is_forced {
            engine.force_release("data", "a", "checked").await
        } else {
            engine.detach("data", "a").await
        }
        .unwrap();
        next(&mut events, |event| matches!(event, Event::ClaimFreed { .. }).then_some(())).await;
    }
}

/// It counts the process's threads, so it runs itself again in a process of its own.
#[test]
fn two_engines_leave_no_thread_behind() {
    if std::env::var_os("IS_ALONE").is_none() {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        let output = alone
            .args(["--exact", "typed::two_engines_leave_no_thread_behind"])
            .env("IS_ALONE", "1")
            .output()
            .unwrap();
        return assert!(printed(&output).contains("1 passed"), "{}", printed(&output));
    }
    // One that has been joined can linger in this list for a moment, with no memory of its own.
    let is_live = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("status")).is_ok_and(|text| text.contains("VmSize"))
    };
    let threads = || fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_live).count();
    let before = threads();
    let dir = tempfile::tempdir().unwrap();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        for round in 0..2 {
            let engines = [in_memory(), Engine::start(Default::default(), dir.path()).unwrap()];
            assert_eq!(engines[1].heartbeat("a").await.is_ok(), round == 1);
            for engine in &engines {
                engine.register_node(Node::new("a", 1, 1)).await.unwrap();
                engine
                    .serve(tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), async {})
                    .await
                    .unwrap();
            }
            assert!(threads() > before);
            drop(engines);
            assert_eq!(threads(), before);
        }
    });
}
