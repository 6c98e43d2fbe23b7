//! What may be stored while servers of several versions run.

use semver::Version;

use super::Command;
use crate::{
    acl::AclCommand, drain::DrainCommand, liveness::NodeCommand, model::Refusal, scheduler::JobCommand,
    volume::VolumeCommand,
};

/// A live server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: String,
    pub version: String,
}

impl Command {
    /// What the command makes use of, and the first version that can read what it stores.
    /// A command that stores something new gets a line here.
    fn feature(&self) -> Option<(&'static str, Version)> {
        match self {
            Command::Volume(VolumeCommand::Register { .. }) => Some(("volumes", Version::new(0, 1, 0))),
            Command::Acl(
                AclCommand::PutPolicy(_) | AclCommand::Bootstrap { .. } | AclCommand::CreateToken(_),
            ) => Some(("access control", Version::new(0, 1, 0))),
            Command::Node(NodeCommand::SetClockOffset(_)) => Some(("a cluster ID", Version::new(0, 3, 0))),
            Command::Audited(_, command) => command.feature(),
            Command::Maintenance(_) => Some(("hooks, rules and notifications", Version::new(0, 3, 0))),
            Command::Drain(DrainCommand::StartFleet(new)) if !new.options.are_default() => {
                Some(("hooks, gates, windows, soaks and failure domains", Version::new(0, 3, 0)))
            }
            Command::Drain(DrainCommand::StartFleet(_)) => Some(("fleet drains", Version::new(0, 2, 0))),
            Command::Job(JobCommand::Register(submission)) if submission.spec.has_probe() => {
                Some(("unmoor.probe", Version::new(0, 3, 0)))
            }
            Command::Job(JobCommand::Register(submission)) if submission.spec.has_drain_settings() => {
                Some(("unmoor.* meta", Version::new(0, 2, 0)))
            }
            _ => None,
        }
    }

    /// Refuses what one of the servers would not understand. A pre-release counts as its release.
    pub fn check_known_to(&self, peers: &[Peer]) -> Result<(), Refusal> {
        let Some((feature, since)) = self.feature() else { return Ok(()) };
        let knows = |peer: &Peer| {
            Version::parse(&peer.version).is_ok_and(|it| Version::new(it.major, it.minor, it.patch) >= since)
        };
        let Some(Peer { name, version }) = peers.iter().find(|peer| !knows(peer)) else { return Ok(()) };
        Err(Refusal::Conflict(format!(
            "using {feature} takes version {since} on every server, and {name} runs {version}; upgrade or stop it"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{disk, register_volume};

    #[test]
    fn a_feature_waits_for_every_live_server() {
        let check = |command: Command, versions: &[&str]| {
            let peer = |version: &&str| Peer { name: "s".into(), version: version.to_string() };
            command.check_known_to(&versions.iter().map(peer).collect::<Vec<_>>()).is_ok()
        };
        let cases: [(&[&str], bool); 5] = [
            (&[], true),
            (&["0.1.0", "1.0.0"], true),
            (&["0.1.0-rc.1"], true),
            (&["0.2.0", "0.0.9"], false),
            (&["nonsense"], false),
        ];
        for (versions, expected) in cases {
            assert_eq!(check(register_volume("data", disk("data")), versions), expected, "{versions:?}");
            assert!(check(Command::Volume(VolumeCommand::RetryCalls), versions));
        }
    }
}
