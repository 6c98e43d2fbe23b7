//! The sentence for each wait of a volume claim. It follows the volume's name, which "it" refers to.

use unmoor_state::model::{Advice, ClaimBlocker, ClaimWait, Failure, Holder, Retry};

use super::{Audience, Wording, shell::unmoor_volume};

impl Wording<'_> {
    pub(crate) fn claim_wait(self, wait: &ClaimWait) -> String {
        let name = &wait.node_name;
        let fence = self.fence_if_off(wait.at.node);
        match &wait.blocker {
            ClaimBlocker::InUse => format!("it is in use on {name}"),
            ClaimBlocker::Stopping => {
                format!("{name} has not reported yet that the allocation using it has stopped")
            }
            ClaimBlocker::Disconnected => {
                format!("{name} is disconnected, and its allocations are not marked lost yet; {fence}")
            }
            ClaimBlocker::Brake => format!("the brake holds {name}; {}", self.past_the_brake(wait.at.node)),
            ClaimBlocker::ReleaseDelay { until } => {
                format!("{name} has until {} to reconnect; {fence}", self.time(*until))
            }
            ClaimBlocker::Manual => {
                format!("{name} is lost, and release = \"manual\"; {}, or {fence}", self.detach(wait))
            }
            ClaimBlocker::Unfenced { until: Some(at) } => {
                format!("{name} may write to it until that node fences itself at {}; {fence}", self.time(*at))
            }
            ClaimBlocker::Unfenced { until: None } => {
                format!("{name} is lost, and nothing proves that it has stopped writing; {fence}")
            }
            ClaimBlocker::Due(kind) => {
                format!("its {kind} on {name} is queued behind the plugin's rate limit")
            }
            ClaimBlocker::Unanswered { kind, until } => format!(
                "its {kind} on {name} has no final answer yet, and may take effect until {}",
                self.time(*until)
            ),
            ClaimBlocker::Failed { failure, retry } => {
                let text = format!("{}; {}", failure_text(failure, name), self.retry(*retry));
                self.with_workaround(text, wait)
            }
            ClaimBlocker::NoController { plugin } => {
                self.with_workaround(format!("plugin {plugin} has no healthy controller; start one"), wait)
            }
            ClaimBlocker::DetachPendingElsewhere(other) => {
                format!("its detach from node {} is not confirmed yet", self.id(other.node))
            }
        }
    }

    fn detach(self, wait: &ClaimWait) -> String {
        match self.audience {
            Audience::Operator => format!("run `{}`", self.command(&Advice::Detach { at: wait.at.clone() })),
            Audience::Embedder => "call `Engine::detach`".into(),
        }
    }

    fn retry(self, retry: Retry) -> String {
        match retry {
            Retry::At(at) => format!("the next try is at {}", self.time(at)),
            Retry::Out { until } => {
                format!("another call is in flight, and may take effect until {}", self.time(until))
            }
            Retry::OnRequest => {
                let collect = self.audience.pick("`nomad system gc`", "`Engine::collect`");
                format!("once the cause is fixed, {collect} tries it again")
            }
        }
    }

    fn with_workaround(self, text: String, wait: &ClaimWait) -> String {
        match self.workaround(wait) {
            Some(workaround) => format!("{text}; {workaround}"),
            None => text,
        }
    }

    /// How to go on while a call cannot be made, or keeps failing.
    fn workaround(self, wait: &ClaimWait) -> Option<String> {
        let name = &wait.node_name;
        if wait.holder == Holder::Lost {
            let fence = self.fence(wait.at.node);
            return Some(format!("{name} is down and may still write, so power it off, then {fence}"));
        }
        if !wait.yields_to_force {
            return None;
        }
        if wait.holder == Holder::Finished {
            return Some(format!("{name} no longer writes to it, so it is safe to release it by force"));
        }
        Some(match self.audience {
            Audience::Operator => format!(
                "`unmoor volume release --node {} {}` shows the risk of a forced release",
                self.id(wait.at.node),
                unmoor_volume(&wait.at.volume)
            ),
            Audience::Embedder => {
                format!("{name} may still write, so `Engine::force_release` could corrupt the data")
            }
        })
    }
}

fn failure_text(Failure { kind, code, message, count, .. }: &Failure, node_name: &str) -> String {
    let times = if *count == 1 { "once".into() } else { format!("{count} times") };
    let text = format!("its {kind} on {node_name} failed {times}: {code}");
    if message.is_empty() { text } else { format!("{text}: {message}") }
}
