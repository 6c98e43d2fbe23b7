//! Calls to storage plugins: their turns, their limits and their fate when something restarts.

use std::{num::NonZeroU32, pin::Pin};

use tokio::time::{Instant, sleep, timeout};

use crate::rig::*;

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

async fn add_storage_node(rig: &Rig, number: u128) -> NodeId {
    let node = NodeId(IdSource::new(number).fresh());
    let monolith = |id| PluginInstance {
        capabilities: [Capability::Attach].into(),
        ..PluginInstance::new(id, PluginKind::Monolith, &number.to_string())
    };
    let profile = Profile { plugins: vec![monolith(PLUGIN), monolith("stuck")], ..profile("node", 20) };
    rig.context.register(node, SecretHash::of(""), profile).await.unwrap();
    node
}

/// Runs a job of that name on a volume of that name, and has its copies claim it.
async fn claim_all(rig: &Rig, name: &str, plugin: &str, copies: u32) {
    rig.run(register_volume(name, VolumeSpec { plugin: plugin.into(), ..disk(name) })).await;
    let job = database(|group| {
        (group.count, group.volumes[0].source) = (copies, name.into());
        group.volumes[0].modes.access = Access::MultiNodeMultiWriter;
    });
    rig.register(name, job).await;
    for alloc in rig.active(name) {
        rig.run(claim(&alloc, name)).await;
    }
}

fn attached(rig: &Rig) -> usize {
    rig.state().attachments().filter(|attachment| attachment.link.is_usable()).count()
}

#[test]
fn a_volume_has_one_call_in_flight() {
    paused(async {
        let (rig, slow, began) = (Rig::new(), Arc::new(Slow::default()), Instant::now());
        rig.context.set_nodes(slow.clone());
        for number in 0..3 {
            add_storage_node(&rig, number).await;
        }
        claim_all(&rig, "shared", PLUGIN, 3).await;
        pass(secs(9)).await;
        assert_eq!((slow.seconds(PLUGIN, began), attached(&rig)), (vec![0, 1, 2], 3));
    });
}

#[test]
fn each_plugin_has_its_own_limits_and_a_stuck_one_holds_up_no_other() {
    for (concurrency, rate, expected) in
        [(1, 100, [0, 1, 2, 3]), (8, 100, [0, 0, 0, 0]), (8, 1, [0, 1, 2, 3]), (2, 100, [0, 0, 1, 1])]
    {
        paused(async {
            let mut settings = Rig::patient();
            let own = PluginSettings {
                concurrency: NonZeroU32::new(concurrency),
                calls_per_second: NonZeroU32::new(rate),
                ..Default::default()
            };
            settings.volumes.plugin.insert(PLUGIN.into(), own);
            let (rig, slow, began) =
                (Rig::with(settings, Arc::new(Spread)), Arc::new(Slow::default()), Instant::now());
            rig.context.set_nodes(slow.clone());
            add_storage_node(&rig, 0).await;
            for number in 0..14 {
                claim_all(&rig, &format!("v{number}"), if number < 10 { "stuck" } else { PLUGIN }, 1).await;
            }
            pass(secs(9)).await;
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
        let rig = Rig::new();
        let node = add_storage_node(&rig, 0).await;
        claim_all(&rig, "data", PLUGIN, 1).await;
        let call = rig.context.fetch_calls(node).await.remove(0);
        assert_eq!(rig.state().attachments().next().unwrap().calls[0].id, call.id);
        rig.crew.inject(ActorKind::VolumeWatcher, Fault::Panic);
        assert!(timeout(secs(30), rig.context.fetch_calls(node)).await.is_err());
        rig.context.answer_call(NodeId::MAX, call.id, Answer::failed(Code::Internal, "from another node"));
        rig.context.answer_call(node, call.id, Answer::default());
        pass(MS).await;
        assert_eq!(attached(&rig), 1);
    });
}

#[test]
fn a_call_that_will_get_no_answer_is_repeated_under_a_new_id() {
    for (cause, expected_wait) in
        [("server restart", 0), ("agent restart", 0), ("controller lost", 0), ("timeout", 60)]
    {
        paused(async {
            let mut rig = Rig::new();
            let mut nodes = [add_storage_node(&rig, 0).await, add_storage_node(&rig, 1).await];
            nodes.sort();
            rig.run(NodeCommand::SetEligibility { node: nodes[0], eligible: false }).await;
            claim_all(&rig, "data", PLUGIN, 1).await;
            let (first, began) = (rig.context.fetch_calls(nodes[0]).await.remove(0), Instant::now());
            match cause {
                "server restart" => rig = rig.restart(),
                "agent restart" => rig.context.forget_calls(nodes[0]),
                "controller lost" => {
                    rig.run(NodeCommand::MissedHeartbeat { node: nodes[0], brake: false }).await
                }
                _ => {}
            }
            let second =
                rig.context.fetch_calls(nodes[usize::from(!cause.ends_with("restart"))]).await.remove(0);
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
        let rig = Rig::new();
        add_storage_node(&rig, 0).await;
        claim_all(&rig, "data", PLUGIN, 1).await;
        pass(secs(2) + 10 * MS).await;
        let attachment = rig.state().attachments().next().unwrap().clone();
        assert!(
            attachment.calls.is_empty()
                && attachment.failure.as_ref().unwrap().message.contains("is not fetching calls")
        );
    });
}

#[test]
fn work_and_releases_that_wait_for_storage_are_woken_by_it() {
    paused(async {
        let rig = Rig::new();
        rig.context.set_nodes(Arc::new(Slow::default()));
        let node = add_storage_node(&rig, 0).await;
        rig.register("db", database(|_| {})).await;
        rig.run(register_volume("data", disk("data"))).await;
        rig.run(claim(&rig.active("db")[0], "data")).await;
        pass(secs(2)).await;
        rig.run(NodeCommand::MissedHeartbeat { node, brake: false }).await;
        pass(HOUR).await;
        assert_eq!(attached(&rig), 1, "the only controller was on that node");
        add_storage_node(&rig, 1).await;
        pass(secs(1) + 10 * MS).await;
        assert_eq!((rig.state().attachments().count(), rig.active("db").len()), (0, 1));
    });
}
