//! Which agent is a node.

use crate::test_engine::*;

const NODE: NodeId = NodeId::MAX;

fn session(number: u128) -> SessionId {
    IdSource::new(number).fresh()
}

async fn register(
    engine: &TestEngine,
    number: u128,
    instance: &str,
    cluster: Option<ClusterId>,
) -> Option<IdentityRefusal> {
    let machine = if instance.ends_with("boot") { "a" } else { instance };
    let registration = Registration {
        node: NODE,
        secret: SecretHash::of(""),
        profile: profile(machine, 1),
        session: Some(AgentSession { id: session(number), instance: instance.into(), is_restored: false }),
        previous_sessions: vec![session(1)],
        cluster: cluster.map(|id| id.to_string()),
    };
    match engine.context.nodes.register_agent(registration).await {
        Ok(_) => None,
        Err(SubmitError::Refused(Refusal::Identity(refusal))) => Some(refusal),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_cloned_agent_is_refused_once_the_original_sends_a_heartbeat_and_is_shown_while_it_asks() {
    paused(async {
        let engine = TestEngine::with(Settings::default(), Arc::new(Spread));
        assert_eq!(register(&engine, 1, "original", None).await, None);
        assert_eq!(register(&engine, 2, "copy", None).await, Some(IdentityRefusal::SessionPending));
        assert_eq!(engine.context.nodes.refused_agents(), []);
        advance(secs(5)).await;
        engine.context.nodes.heartbeat(NODE).await.unwrap();
        assert_eq!(register(&engine, 2, "copy", None).await, Some(IdentityRefusal::DuplicateAgent));
        assert_eq!(&*engine.context.nodes.refused_agents()[0].name, "copy");
        assert_eq!(&*engine.state().node(NODE).unwrap().profile.name, "original");
        advance(secs(31)).await;
        assert_eq!(engine.context.nodes.refused_agents(), []);
    });
}

#[test]
fn a_machine_that_reboots_quickly_is_back_before_it_counts_as_lost() {
    paused(async {
        let engine = TestEngine::with(Settings::default(), Arc::new(Spread));
        assert_eq!(register(&engine, 1, "first boot", None).await, None);
        advance(secs(9)).await;
        assert_eq!(register(&engine, 2, "second boot", None).await, Some(IdentityRefusal::SessionPending));
        advance(secs(2)).await;
        assert_eq!(register(&engine, 2, "second boot", None).await, None);
        assert_eq!(engine.state().node(NODE).unwrap().events.len(), 1, "it was never lost");
    });
}

#[test]
fn only_a_node_that_is_unknown_can_be_another_clusters() {
    paused(async {
        let engine = TestEngine::new();
        advance(MS).await;
        let ours = engine.state().cluster_id();
        assert_eq!(
            register(&engine, 1, "a", Some(ClusterId::MAX)).await,
            Some(IdentityRefusal::OtherCluster)
        );
        assert_eq!(engine.state().node_count(), 0);
        assert_eq!(register(&engine, 1, "a", ours).await, None);
        assert_eq!(register(&engine, 1, "a", Some(ClusterId::MAX)).await, None);
        assert!(ours.is_some() && engine.restart().state().cluster_id() == ours);
    });
}

#[test]
fn a_cloned_agent_on_another_machine_waits_until_a_silent_node_is_down() {
    paused(async {
        let engine = TestEngine::with(Settings::default(), Arc::new(Spread));
        assert_eq!(register(&engine, 1, "original", None).await, None);
        advance(secs(11)).await;
        assert_eq!(register(&engine, 2, "copy", None).await, Some(IdentityRefusal::SessionPending));
        advance(secs(10)).await;
        assert_eq!(register(&engine, 2, "copy", None).await, None);
    });
}
