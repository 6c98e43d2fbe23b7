//! Which agent is a node.

use crate::rig::*;

const NODE: NodeId = NodeId::MAX;

fn session(number: u128) -> SessionId {
    IdSource::new(number).fresh()
}

async fn register(
    rig: &Rig,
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
    match rig.context.register_agent(registration).await {
        Ok(_) => None,
        Err(SubmitError::Refused(Refusal::Identity(refusal))) => Some(refusal),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_copy_is_refused_once_the_original_is_heard_and_is_shown_while_it_asks() {
    paused(async {
        let rig = Rig::with(Settings::default(), Arc::new(Spread));
        assert_eq!(register(&rig, 1, "original", None).await, None);
        assert_eq!(register(&rig, 2, "copy", None).await, Some(IdentityRefusal::SessionPending));
        assert_eq!(rig.context.refused_agents(), []);
        pass(secs(5)).await;
        rig.context.heartbeat(NODE).await.unwrap();
        assert_eq!(register(&rig, 2, "copy", None).await, Some(IdentityRefusal::DuplicateAgent));
        assert_eq!(&*rig.context.refused_agents()[0].name, "copy");
        assert_eq!(&*rig.state().node(NODE).unwrap().profile.name, "original");
        pass(secs(31)).await;
        assert_eq!(rig.context.refused_agents(), []);
    });
}

#[test]
fn a_machine_that_reboots_quickly_is_back_before_it_counts_as_lost() {
    paused(async {
        let rig = Rig::with(Settings::default(), Arc::new(Spread));
        assert_eq!(register(&rig, 1, "first boot", None).await, None);
        pass(secs(9)).await;
        assert_eq!(register(&rig, 2, "second boot", None).await, Some(IdentityRefusal::SessionPending));
        pass(secs(2)).await;
        assert_eq!(register(&rig, 2, "second boot", None).await, None);
        assert_eq!(rig.state().node(NODE).unwrap().events.len(), 1, "it was never lost");
    });
}

#[test]
fn only_a_node_that_is_unknown_can_be_another_clusters() {
    paused(async {
        let rig = Rig::new();
        pass(MS).await;
        let ours = rig.state().cluster_id();
        assert_eq!(register(&rig, 1, "a", Some(ClusterId::MAX)).await, Some(IdentityRefusal::OtherCluster));
        assert_eq!(rig.state().node_count(), 0);
        assert_eq!(register(&rig, 1, "a", ours).await, None);
        assert_eq!(register(&rig, 1, "a", Some(ClusterId::MAX)).await, None);
        assert!(ours.is_some() && rig.restart().state().cluster_id() == ours);
    });
}

#[test]
fn a_copy_on_another_machine_waits_until_a_silent_node_is_down() {
    paused(async {
        let rig = Rig::with(Settings::default(), Arc::new(Spread));
        assert_eq!(register(&rig, 1, "original", None).await, None);
        pass(secs(11)).await;
        assert_eq!(register(&rig, 2, "copy", None).await, Some(IdentityRefusal::SessionPending));
        pass(secs(10)).await;
        assert_eq!(register(&rig, 2, "copy", None).await, None);
    });
}
