//! Every reason for which a volume is not yet attached, or not yet free.

use std::fmt;

use super::advice::Advice;
use crate::model::{AttachmentKey, CallKind, ClockOffset, Failure, Name, Timestamp, shell_operand};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimBlocker {
    /// Its allocation runs.
    InUse,
    /// The node is heard, and has not reported the allocation's end.
    Stopping,
    /// The node is silent, but its work has not been given up.
    Disconnected,
    Brake,
    /// `[volumes.lost] after` has not passed, or a purged node may still register again.
    Patience {
        until: Timestamp,
    },
    Manual,
    /// Nothing shows that the lost node can no longer write. It fences itself at `until`.
    Unfenced {
        until: Option<Timestamp>,
    },
    /// A call is due, and waits only for its turn at the plugin.
    Due(CallKind),
    Unanswered {
        kind: CallKind,
        until: Timestamp,
    },
    /// It stays the reason through every retry, until a call succeeds.
    Failed {
        failure: Failure,
        retry: Retry,
    },
    NoController {
        plugin: Name,
    },
    /// Its detach from that other node is not confirmed.
    OwedElsewhere(AttachmentKey),
}

/// What follows a failed call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    At(Timestamp),
    /// Another call has gone out, and has no answer yet.
    Out {
        until: Timestamp,
    },
    /// The error is final, until something changes or an operator asks.
    OnRequest,
}

impl ClaimBlocker {
    /// A stable name for scripts.
    pub fn code(&self) -> &'static str {
        match self {
            Self::InUse => "claim-in-use",
            Self::Stopping => "claim-stopping",
            Self::Disconnected => "claim-node-silent",
            Self::Brake => "claim-brake",
            Self::Patience { .. } => "claim-delay",
            Self::Manual => "claim-manual",
            Self::Unfenced { .. } => "claim-unfenced",
            Self::Due(_) => "call-due",
            Self::Unanswered { .. } => "call-unanswered",
            Self::Failed { .. } => "call-failed",
            Self::NoController { .. } => "no-controller",
            Self::OwedElsewhere(_) => "detach-owed",
        }
    }

    /// What time alone will bring, and when.
    pub fn next(&self) -> Option<(&'static str, Timestamp)> {
        match self {
            Self::Patience { until } => Some(("the release begins", *until)),
            Self::Unanswered { until, .. } | Self::Failed { retry: Retry::Out { until }, .. } => {
                Some(("the call times out", *until))
            }
            Self::Unfenced { until } => until.map(|at| ("the claim is freed", at)),
            Self::Failed { retry: Retry::At(at), .. } => Some(("the call is tried again", *at)),
            _ => None,
        }
    }

    pub fn until(&self) -> Option<Timestamp> {
        self.next().map(|(_, at)| at)
    }
}

/// A snag with its place, which the commands that end it have to name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimWait {
    pub at: AttachmentKey,
    pub node_name: Name,
    pub blocker: ClaimBlocker,
    /// A forced release would end it.
    pub yields_to_force: bool,
    pub holder: Holder,
}

/// Whether the node of a claim, or of a detach that is owed, can still write to the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// It may have the volume mounted, or is about to.
    Live,
    /// It is down or purged, and nothing proves that it has stopped writing.
    Lost,
    /// It has unmounted the volume, or is fenced. Only the provider's attachment is left.
    Finished,
}

impl ClaimWait {
    /// The safest thing that an operator can do about it.
    pub fn advice(&self) -> Option<Advice> {
        let node = self.at.node;
        let advice = match &self.blocker {
            ClaimBlocker::Disconnected | ClaimBlocker::Patience { .. } | ClaimBlocker::Unfenced { .. } => {
                Advice::fence(node)
            }
            ClaimBlocker::Failed { .. } | ClaimBlocker::NoController { .. }
                if self.holder == Holder::Lost =>
            {
                Advice::fence(node)
            }
            ClaimBlocker::Failed { .. } if self.is_safe_to_force() => Advice::Fix(self.force_command()),
            ClaimBlocker::Failed { .. } => {
                Advice::See(format!("nomad volume status {}", self.at.volume.arguments("-")))
            }
            ClaimBlocker::NoController { plugin } => {
                Advice::See(format!("nomad plugin status {}", shell_operand(plugin)))
            }
            ClaimBlocker::Brake => Advice::Fix("unmoor brake release".into()),
            ClaimBlocker::Manual => {
                Advice::Fix(format!("nomad volume detach {} {}", self.at.volume.arguments("-"), node.short()))
            }
            ClaimBlocker::InUse
            | ClaimBlocker::Stopping
            | ClaimBlocker::Due(_)
            | ClaimBlocker::Unanswered { .. }
            | ClaimBlocker::OwedElsewhere(_) => {
                return None;
            }
        };
        Some(advice)
    }

    fn is_safe_to_force(&self) -> bool {
        self.yields_to_force && self.holder == Holder::Finished
    }

    fn force_command(&self) -> String {
        let node = self.at.node.short();
        let volume = self.at.volume.arguments("--");
        format!("unmoor volume release --node {node} --force --reason 'the detach keeps failing' {volume}")
    }

    /// How to go on while a call cannot be made, or keeps failing.
    fn way_around(&self) -> String {
        let name = &self.node_name;
        let node = self.at.node.short();
        match self.holder {
            Holder::Lost => format!(
                "; {name} is down and may still write, so power it off, then run `unmoor fence {node}`"
            ),
            _ if !self.yields_to_force => String::new(),
            Holder::Finished => {
                format!("; {name} no longer writes to it, so it is safe to release it by force")
            }
            Holder::Live => {
                let volume = self.at.volume.arguments("--");
                format!(
                    "; `unmoor volume release --node {node} {volume}` shows the risk of going on without it"
                )
            }
        }
    }
}

impl ClaimWait {
    /// The reason, for a person.
    pub fn text(&self, offset: ClockOffset) -> impl fmt::Display {
        fmt::from_fn(move |f| self.write_text(f, offset))
    }

    fn write_text(&self, f: &mut fmt::Formatter<'_>, offset: ClockOffset) -> fmt::Result {
        let time = |at: &Timestamp| offset.time_of_day(*at);
        let (name, node, volume) = (&self.node_name, self.at.node.short(), &self.at.volume);
        let fence = format!("if the machine is off, run `unmoor fence {node}`");
        let detach = format!("`nomad volume detach {} {node}`", volume.arguments("-"));
        let way_around = self.way_around();
        match &self.blocker {
            ClaimBlocker::InUse => write!(f, "it is in use on {name}"),
            ClaimBlocker::Stopping => {
                write!(f, "{name} has not yet reported the end of the allocation that mounted it")
            }
            ClaimBlocker::Disconnected => {
                write!(f, "{name} is silent, and its work has not been given up; {fence}")
            }
            ClaimBlocker::Brake => write!(f, "the brake holds {name}; see `unmoor brake`, or {fence}"),
            ClaimBlocker::Patience { until } => {
                write!(f, "{name} has until {} to come back; {fence}", time(until))
            }
            ClaimBlocker::Manual => {
                write!(f, "{name} is lost, and release = \"manual\"; run {detach}, or {fence}")
            }
            ClaimBlocker::Unfenced { until: Some(at) } => {
                write!(f, "{name} may write to it until it fences itself at {}; {fence}", time(at))
            }
            ClaimBlocker::Unfenced { until: None } => {
                write!(f, "{name} is lost, and no detach proves that it cannot write; {fence}")
            }
            ClaimBlocker::Due(kind) => {
                write!(f, "its {kind} on {name} is next, within the plugin's rate limit")
            }
            ClaimBlocker::Unanswered { kind, until } => {
                write!(f, "its {kind} on {name} has no final answer yet, and may land until {}", time(until))
            }
            ClaimBlocker::Failed { failure: Failure { kind, code, message, count, .. }, retry } => {
                let times = if *count == 1 { "once".into() } else { format!("{count} times") };
                write!(
                    f,
                    "its {kind} on {name} failed {times}: {code}{}{message}; ",
                    if message.is_empty() { "" } else { ": " }
                )?;
                match retry {
                    Retry::At(at) => write!(f, "the next try is at {}", time(at))?,
                    Retry::Out { until } => {
                        write!(f, "another call is out, and may land until {}", time(until))?
                    }
                    Retry::OnRequest => write!(f, "once that is mended, `nomad system gc` tries it again")?,
                }
                f.write_str(&way_around)
            }
            ClaimBlocker::NoController { plugin } => {
                write!(f, "plugin {plugin} has no healthy controller; start one{way_around}")
            }
            ClaimBlocker::OwedElsewhere(other) => {
                write!(f, "its detach from node {} is not confirmed yet", other.node.short())
            }
        }
    }
}
