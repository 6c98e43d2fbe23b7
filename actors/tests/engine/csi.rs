//! Calls to storage plugins: their order, their limits and what becomes of them when something restarts.

use std::{num::NonZeroU32, pin::Pin};

use tokio::time::{Instant, sleep, timeout};

use crate::test_engine::*;

/// Takes a second over each call, and never answers for the plugin `stuck`.
#[derive(Default)]
struct Slow(Mutex<Vec<(Instant, StorageCall)>>);

impl Nodes for Slow {
    fn deliver(&self, call: &StorageCall) -> Option<Pin<Box<dyn Future<Output = Answer> + Send>>> {
        self.0.lock().unwrap().push((Instant::now(), call.clone()));
        let time = if &*call.spec.plugin == "stuck" { HOUR } else { secs(1) };
        Some(Box::pin(async move {
            sleep(time).await;
            Answer::default()
        }))
    }
}

impl Slow {
    /// In which second each call to the plugin began.
    fn seconds(&self, plugin: &str, since: Instant) -> Vec<u64> {
        let calls = self.0.lock().unwrap();
        calls
            .iter()
            .filter(|(_, call)| &*call.spec.plugin == plugin)
            .map(|(at, _)| (*at - since).as_secs())
            .collect()
    }
}

async fn add_storage_node(engine: &TestEngine, number: u128) -> NodeId {
    let node = NodeId(IdSource::new(number).fresh());
    let monolith = |id| PluginInstance {
        capabilities: [Capability::Attach].into(),
        ..PluginInstance::new(id, PluginKind::Monolith, &number.to_string())
    };
    let profile = Profile { plugins: vec![monolith(PLUGIN), monolith("stuck")], ..profile("node", 20) };
    engine.context.nodes.register(node, SecretHash::of(""), profile).await.unwrap();
    node
}

/// Runs a job of that name on a volume of that name, and has its allocations claim it.
async fn claim_all(engine: &TestEngine, name: &str, plugin: &str, allocs: u32) {
    engine.run(register_volume(name, VolumeSpec { plugin: plugin.into(), ..disk(name) })).await;
    let job = database(|group| {
        group.count = allocs;
        group.volumes[0].source = name.into();
        group.volumes[0].modes.access = Access::MultiNodeMultiWriter;
    });
    engine.register(name, job).await;
    for alloc in engine.active(name) {
        engine.run(claim(&alloc, name)).await;
    }
}

fn attached(engine: &TestEngine) -> usize {
    engine.state().attachments().filter(|attachment| attachment.publish_state.is_usable()).count()
}

#[test]
fn a_volume_has_one_call_in_flight() {
    paused(async {
        let engine = TestEngine::new();
        let slow = Arc::new(Slow::default());
        let began = Instant::now();
        engine.context.csi.set_nodes(slow.clone());
        for number in 0..3 {
            add_storage_node(&engine, number).await;
        }
        claim_all(&engine, "shared", PLUGIN, 3).await;
        advance(secs(9)).await;
        assert_eq!((slow.seconds(PLUGIN, began), attached(&engine)), (vec![0, 1, 2], 3));
    });
}

#[test]
fn each_plugin_has_its_own_limits_and_a_stuck_one_holds_up_no_other() {
    for (concurrency, rate, expected) in
        [(1, 100, [0, 1, 2, 3]), (8, 100, [0, 0, 0, 0]), (8, 1, [0, 1, 2, 3]), (2, 100, [0, 0, 1, 1])]
    {
        paused(async {
            let mut settings = TestEngine::without_heartbeats();
            let own = PluginSettings {
                concurrency: NonZeroU32::new(concurrency),
                calls_per_second: NonZeroU32::new(rate),
                ..Default::default()
            };
            settings.volumes.plugin.insert(PLUGIN.into(), own);
            let engine = TestEngine::with(settings, Arc::new(Spread));
            let slow = Arc::new(Slow::default());
            let began = Instant::now();
            engine.context.csi.set_nodes(slow.clone());
            add_storage_node(&engine, 0).await;
            for number in 0..14 {
                claim_all(&engine, &format!("v{number}"), if number < 10 { "stuck" } else { PLUGIN }, 1)
                    .await;
            }
            advance(secs(9)).await;
            assert_eq!(
                (slow.seconds("stuck", began).len(), slow.seconds(PLUGIN, began)),
                (8, expected.into())
            );
        });
    }
}

#[test]
fn a_call_is_stored_before_it_is_handed_out_once_and_survives_its_watcher() {
    paused(async {
        let engine = TestEngine::new();
        let node = add_storage_node(&engine, 0).await;
        claim_all(&engine, "data", PLUGIN, 1).await;
        let call = engine.context.csi.fetch_calls(node).await.remove(0);
        assert_eq!(engine.state().attachments().next().unwrap().calls[0].id, call.id);
        engine.actors.inject(watchers::volume_claim::NAME, Fault::Panic);
        assert!(timeout(secs(30), engine.context.csi.fetch_calls(node)).await.is_err());
        engine.context.csi.answer_call(
            NodeId::MAX,
            call.id,
            Answer::failed(Code::Internal, "from another node"),
        );
        engine.context.csi.answer_call(node, call.id, Answer::default());
        advance(MS).await;
        assert_eq!(attached(&engine), 1);
    });
}

#[test]
fn a_call_that_will_get_no_answer_is_repeated_under_a_new_id() {
    for (cause, expected_wait) in
        [("server restart", 0), ("agent restart", 0), ("controller lost", 0), ("timeout", 60)]
    {
        paused(async {
            let mut engine = TestEngine::new();
            let mut nodes = [add_storage_node(&engine, 0).await, add_storage_node(&engine, 1).await];
            nodes.sort();
            engine.run(NodeCommand::SetEligibility { node: nodes[0], eligible: false }).await;
            claim_all(&engine, "data", PLUGIN, 1).await;
            let first = engine.context.csi.fetch_calls(nodes[0]).await.remove(0);
            let began = Instant::now();
            match cause {
                "server restart" => engine = engine.restart(),
                "agent restart" => engine.context.csi.forget_calls(nodes[0]),
                "controller lost" => {
                    engine.run(NodeCommand::MissedHeartbeat { node: nodes[0], brake: false }).await
                }
                _ => {}
            }
            let second = engine
                .context
                .csi
                .fetch_calls(nodes[usize::from(!cause.ends_with("restart"))])
                .await
                .remove(0);
            assert!(second.id != first.id && second.kind == first.kind, "{cause}");
            assert_eq!(
                (began.elapsed().as_secs(), second.term > first.term),
                (expected_wait, cause == "server restart"),
                "{cause}"
            );
        });
    }
}

#[test]
fn a_call_that_its_node_never_fetches_fails_soon_and_leaves_no_doubt() {
    paused(async {
        let engine = TestEngine::new();
        add_storage_node(&engine, 0).await;
        claim_all(&engine, "data", PLUGIN, 1).await;
        advance(secs(2) + 10 * MS).await;
        let attachment = engine.state().attachments().next().unwrap().clone();
        assert!(
            attachment.calls.is_empty()
                && attachment.failure.as_ref().unwrap().message.contains("is not fetching calls")
        );
    });
}

#[test]
fn work_and_releases_that_wait_for_storage_are_woken_by_it() {
    paused(async {
        let engine = TestEngine::new();
        engine.context.csi.set_nodes(Arc::new(Slow::default()));
        let node = add_storage_node(&engine, 0).await;
        engine.register("db", database(|_| {})).await;
        engine.run(register_volume("data", disk("data"))).await;
        engine.run(claim(&engine.active("db")[0], "data")).await;
        advance(secs(2)).await;
        engine.run(NodeCommand::MissedHeartbeat { node, brake: false }).await;
        advance(HOUR).await;
        assert_eq!(attached(&engine), 1, "the only controller was on that node");
        add_storage_node(&engine, 1).await;
        advance(secs(1) + 10 * MS).await;
        assert_eq!((engine.state().attachments().count(), engine.active("db").len()), (0, 1));
    });
}
