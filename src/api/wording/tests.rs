//! What each audience is told.

use std::sync::Arc;

use unmoor_state::{
    explain::{ClaimReport, Waiter, Waiting},
    model::*,
    testing::*,
};

use super::{Audience, Wording, samples::every_wait};
use crate::api::{Drain, Error, Reason};

/// A node whose one allocation has the volume `data` mounted.
struct Mounted {
    cluster: Cluster,
    alloc: Arc<Alloc>,
    attachment: Arc<Attachment>,
}

fn mounted() -> Mounted {
    let mut cluster = Cluster::default();
    let node = cluster.add_storage_node(1);
    cluster.run(register_volume("data", disk("data")));
    cluster.register("db", database(|_| {}));
    let alloc = cluster.active("db").remove(0);
    cluster.mount(&alloc, "data");
    let attachment = cluster.state.attachment(&volume("data"), node).unwrap().clone();
    Mounted { cluster, alloc, attachment }
}

fn names_a_command(text: &str) -> bool {
    ["nomad ", "unmoor ", " -", "`-"].iter().any(|mark| text.contains(mark))
}

/// The wait in every form that has a sentence or advice of its own.
fn variations(wait: &ClaimWait) -> Vec<ClaimWait> {
    let blockers = match &wait.blocker {
        ClaimBlocker::Failed { failure, .. } => {
            [Retry::At(Timestamp::MAX), Retry::Out { until: Timestamp::MAX }, Retry::OnRequest]
                .map(|retry| ClaimBlocker::Failed { failure: failure.clone(), retry })
                .to_vec()
        }
        ClaimBlocker::Unfenced { .. } => vec![wait.blocker.clone(), ClaimBlocker::Unfenced { until: None }],
        blocker => vec![blocker.clone()],
    };
    let mut waits = Vec::new();
    for blocker in blockers {
        for holder in [Holder::Live, Holder::Lost, Holder::Finished] {
            for yields_to_force in [false, true] {
                waits.push(ClaimWait { blocker: blocker.clone(), holder, yields_to_force, ..wait.clone() });
            }
        }
    }
    waits
}

fn every_waiter(Mounted { alloc, attachment, .. }: &Mounted) -> Vec<Waiter> {
    let mut waits = every_wait(&attachment.key());
    waits.push(Wait::NodeSilent { node: alloc.node, lost_at: None });
    let conflicts = [
        ClaimConflict::Held { node: alloc.node, alloc: alloc.id },
        ClaimConflict::StaleAlloc(alloc.id),
        ClaimConflict::StaleIdentity(alloc.node),
    ];
    for conflict in conflicts {
        // A placement failure stores the conflict as text.
        let filtered = [(conflict.to_string(), 1)].into();
        waits.push(Wait::NoRoom(PlacementFailure { filtered, ..PlacementFailure::default() }));
        waits.push(Wait::VolumeConflict { volume: volume("data"), conflict });
    }
    let mut waiters = vec![Waiter::Unplaced {
        job: alloc.job.clone(),
        group: alloc.group.clone(),
        failure: PlacementFailure::default(),
        since: Timestamp::EPOCH,
    }];
    for wait in waits {
        if let Wait::Volume { cause, .. } = &wait {
            for wait in variations(cause) {
                waiters.push(Waiter::Claim(attachment.clone(), ClaimReport { claim: None, wait }));
            }
        }
        waiters.push(Waiter::Alloc(Waiting { alloc: alloc.clone(), wait }));
    }
    waiters
}

#[test]
fn no_reason_tells_an_embedder_to_run_a_command() {
    let mounted = mounted();
    for waiter in every_waiter(&mounted) {
        let embedder = Reason::alone(&mounted.cluster.state, &waiter, Audience::Embedder);
        assert!(!names_a_command(&format!("{embedder:?}")), "{embedder:?}");
        assert!(
            embedder.fix.iter().chain(&embedder.see).all(|call| call.starts_with("Engine::")),
            "{embedder:?}"
        );

        let operator = Reason::alone(&mounted.cluster.state, &waiter, Audience::Operator);
        assert!(!format!("{operator:?}").contains("Engine::"), "{operator:?}");
        assert!(
            operator.fix.iter().chain(&operator.see).all(|command| names_a_command(command)),
            "{operator:?}"
        );
        assert_eq!((operator.code, operator.id), (embedder.code, embedder.id));
    }
}

#[test]
fn no_refusal_tells_an_embedder_to_run_a_command() {
    let node = NodeId::MAX;
    let fleet_drain = FleetDrainId::MAX;
    let name = || Name::from("a");
    let refusals = [
        Refusal::NoSuchNode(node),
        Refusal::NoSuchJob(key("db")),
        Refusal::NoSuchAlloc(AllocId::MAX),
        Refusal::NoSuchNamespace(name()),
        Refusal::NoSuchVolume(volume("data")),
        Refusal::NoSuchPlugin(name()),
        Refusal::NoSuchPolicy(name()),
        Refusal::NoSuchToken(TokenId::MAX),
        Refusal::NoSuchFleetDrain(fleet_drain),
        Refusal::UnknownPlugin(name()),
        Refusal::JobTypeChanged(key("db")),
        Refusal::NodeIsDraining { node, name: name() },
        Refusal::NodeInFleetDrain { name: name(), fleet_drain },
        Refusal::NodeInCancelledStep { node, name: name() },
        Refusal::NodeNotAtStep { node, fleet_drain },
        Refusal::VolumeNotReleased { volume: volume("data"), node_name: name() },
        Refusal::Identity(IdentityRefusal::OtherCluster),
        Refusal::Identity(IdentityRefusal::DuplicateAgent),
    ];
    let state = mounted().cluster.state;
    let selection_error = |selector: &str| {
        let drain = Drain { selector: Some(selector.into()), ..Drain::default() };
        drain.node_ids(&state).unwrap_err()
    };
    let selections = ["datacenter=dc1", "datacenter=nowhere"].map(selection_error);
    for error in refusals.map(Error::refused).into_iter().chain(selections) {
        assert!(!names_a_command(&format!("{error} {error:?}")), "{error:?}");
        assert!(names_a_command(error.operator_text()), "{}", error.operator_text());
    }
}

#[test]
fn advice_is_a_command_for_an_operator_and_a_call_for_an_embedder() {
    let node: NodeId = "307991ef-8ca3-4511-9c7b-ab8091f4235d".parse().unwrap();
    let at = |namespace| AttachmentKey { volume: VolumeKey::new(namespace, "db[0]"), node };
    let cases = [
        (
            Advice::Fence { node },
            "unmoor fence 307991ef",
            Some(format!(r#"Engine::fence("{node}", "the machine is off")"#)),
        ),
        (
            Advice::Detach { at: at("default") },
            "nomad volume detach 'db[0]' 307991ef",
            Some(format!(r#"Engine::detach("db[0]", "{node}")"#)),
        ),
        // The typed calls reach only the default namespace.
        (
            Advice::ForceRelease { at: at("team") },
            "unmoor volume release --node 307991ef --force --reason 'the detach keeps failing' --namespace=team 'db[0]'",
            None,
        ),
        (
            Advice::ForceReschedule { job: JobKey::new("team", "-web") },
            "nomad job eval -force-reschedule -namespace=team -- -web",
            None,
        ),
    ];
    let state = Cluster::default().state;
    for (advice, command, call) in cases {
        assert_eq!(Wording::new(&state, Audience::Operator).advice(&advice).as_deref(), Some(command));
        assert_eq!(Wording::new(&state, Audience::Embedder).advice(&advice), call);
    }
}
