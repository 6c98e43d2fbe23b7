//! Calls take and give the host's own IDs, see the caller's observations, and refuse what is not theirs.

use unmoor::{Error, FleetStatus, Job, Liveness, Step, Volume};

use crate::host::*;

fn rolling(nodes: &[&str]) -> Drain {
    let mut drain = Drain::nodes(nodes.iter().copied());
    drain.has_step = true;
    drain
}

#[tokio::test(start_paused = true)]
async fn only_a_whole_id_matches() {
    let uuid = "307991ef-8ca3-4511-9c7b-ab8091f4235d";
    let host = Host::default();
    for node in ["node-10", uuid] {
        host.put(node, Node::new(node));
    }
    host.run("", async |engine| {
        // The last is the start of the UUID that the engine derives from `node-10`.
        let derived = unmoor_state::model::NodeId::named("node-10").short();
        for typed in ["node-1", "307991ef", &derived] {
            let errors = [
                engine.drain(&Drain::nodes([typed])).await.unwrap_err(),
                engine.forecast(&Drain::nodes([typed])).unwrap_err(),
                engine.cancel_drain(typed).await.unwrap_err(),
                engine.drain_progress(typed).unwrap_err(),
                engine.drain_ended(typed).await.unwrap_err(),
                engine.explain_node(typed).unwrap_err(),
                engine.set_eligible(typed, false).await.unwrap_err(),
                engine.fence(typed, "off").await.unwrap_err(),
                engine.purge_node(typed).await.unwrap_err(),
                engine.detach("disk", typed).await.unwrap_err(),
            ];
            let expected = format!("node not found: {typed:?}; no observation describes it");
            for error in errors {
                assert_eq!((error.kind(), &error.to_string()), (ErrorKind::NotFound, &expected));
            }
        }
        assert_eq!(host.asked_after(60).await, NOTHING);

        assert_eq!(engine.drain(&Drain::nodes(["node-10", uuid])).await.unwrap().nodes, [uuid, "node-10"]);
        assert_eq!(engine.drain_ended(uuid).await.unwrap().id, uuid);
        let snapshot = engine.snapshot().unwrap();
        let mut ids: Vec<&str> = snapshot.nodes.iter().map(|node| &*node.id).collect();
        ids.extend(snapshot.drains.iter().map(|node| &*node.id));
        ids.sort();
        assert_eq!(ids, [uuid, uuid, "node-10", "node-10"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_step_takes_the_hosts_id_even_if_that_is_a_uuid_or_the_node_is_gone() {
    let node = "307991ef-8ca3-4511-9c7b-ab8091f4235d";
    let host = Host::default();
    host.put(node, Node::new(node));
    host.run("", async |engine| {
        let id = engine.drain(&rolling(&[node])).await.unwrap().fleet_drain.unwrap();
        pass(0).await;
        assert_eq!(engine.fleet_drains().unwrap()[0].out[0].id, node);
        assert_eq!(
            engine.fleet_step(&id, node, Step::Done).await.unwrap_err().to_string(),
            format!("node {node} is not at that step; `Engine::fleet_drains` shows each node's phase")
        );
        assert_eq!(engine.fleet_step(&id, "typo", Step::Done).await.unwrap_err().kind(), ErrorKind::NotFound);
        engine.fleet_step(&id, node, Step::Begun).await.unwrap();
        engine.purge_node(node).await.unwrap();
        engine.fleet_step(&id, node, Step::Failed("it did not boot".into())).await.unwrap();
        let fleet_drain = engine.fleet_drains().unwrap().remove(0);
        assert_eq!(fleet_drain.status, FleetStatus::Paused);
        assert_eq!(fleet_drain.pause_reason.unwrap(), "a node that is gone: it did not boot");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_returns_from_its_step_says_what_it_waits_for() {
    let host = Host::with_nodes();
    host.answer("uncordon a", Answer::not_yet("it is warming up"));
    host.run("", async |engine| {
        let id = engine.drain(&rolling(&["a"])).await.unwrap().fleet_drain.unwrap();
        pass(0).await;
        for step in [Step::Begun, Step::Done] {
            engine.fleet_step(&id, "a", step).await.unwrap();
        }
        pass(0).await;
        let progress = engine.drain_progress("a").unwrap();
        assert_eq!(progress.state, DrainState::Returning);
        assert_eq!(progress.reason.unwrap().text, "the host has put off the uncordon of a: it is warming up");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_async_call_sees_what_was_observed_just_before_it() {
    let host = Host::with_database();
    host.run("[attach]\nheartbeats = true", async |engine| {
        let new = |node: &'static str| {
            host.put(node, Node::new(node));
            node
        };
        engine.forecast_async(&Drain::nodes([new("f")])).await.unwrap();
        engine.drain(&Drain::nodes([new("g")])).await.unwrap();
        engine.cancel_drain(new("h")).await.unwrap();
        engine.set_eligible(new("i"), false).await.unwrap();
        engine.fence(new("j"), "off").await.unwrap();
        engine.purge_node(new("k")).await.unwrap();
        engine.heartbeat(new("l")).await.unwrap();
        assert_eq!(engine.drain_ended("g").await.unwrap().state, DrainState::Drained);
        host.start("db", "g");
        assert_eq!(engine.drain_ended("g").await.unwrap().state, DrainState::InService);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_listing_shows_a_node_that_is_reported_down_or_not_described() {
    let host = Host::with_database();
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(0).await;
        host.remove_silently("a");
        host.put_silently("b", Node::new("b").state(NodeState::Down));
        host.put_silently("c", Node::new("c").state(NodeState::Off));
        engine.sync(host.everything()).await.unwrap();
        let mut nodes = engine.nodes().unwrap();
        nodes.sort_by(|left, right| left.id.cmp(&right.id));
        assert_eq!(
            nodes.iter().map(|node| node.liveness).collect::<Vec<_>>(),
            [Liveness::Unknown, Liveness::Silent, Liveness::Down, Liveness::Ready, Liveness::Ready]
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_calls_of_standalone_mode_are_refused_by_name() {
    let host = Host::with_database();
    host.run("", async |engine| {
        let errors: [(&str, Error); 13] = [
            ("run_job", engine.run_job(Job::new("web", unmoor::JobKind::Service, [])).await.unwrap_err()),
            ("stop_job", engine.stop_job("db").await.unwrap_err()),
            ("stop_alloc", engine.stop_alloc("db-a").await.unwrap_err()),
            ("jobs", engine.jobs().unwrap_err()),
            ("allocations", engine.allocations("db").unwrap_err()),
            ("register_node", engine.register_node(unmoor::Node::new("z", 1, 1)).await.unwrap_err()),
            ("heartbeat", engine.heartbeat("a").await.unwrap_err()),
            ("assignments", engine.assignments("a", 0).await.unwrap_err()),
            ("report", engine.report("a", &[]).await.unwrap_err()),
            (
                "register_volume",
                engine.register_volume(Volume::new("disk", "ebs", "vol-1")).await.unwrap_err(),
            ),
            ("deregister_volume", engine.deregister_volume("disk").await.unwrap_err()),
            ("force_release", engine.force_release("disk", "a", "why").await.unwrap_err()),
            ("claim", engine.claim("a", "db-a", "disk").await.unwrap_err()),
        ];
        for (call, error) in errors {
            let text = error.to_string();
            let (cause, _next_step) = text.split_once("; ").unwrap();
            assert_eq!(
                cause,
                format!("`Engine::{call}` is for standalone mode, and this engine is attached")
            );
            assert_eq!(error.kind(), ErrorKind::Conflict);
        }
    })
    .await;
}
