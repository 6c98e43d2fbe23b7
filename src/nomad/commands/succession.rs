//! Which of several servers with hooks, windows or a webhook is the maintainer.
//!
//! A running hook's outcome is known only to the process that began it. So the maintainer takes the lead back from
//! anyone, and another server succeeds it only once it has ended or has gone silent.

use std::time::{Duration, Instant};

use uuid::Uuid;

use crate::nomad::variables::{Lead, Maintainer, SILENT_LEADER};

/// A process that takes the lead first lists the cluster, and writes nothing meanwhile.
const SILENT_WHILE_STARTING: Duration = Duration::from_secs(30);
/// If this process could not read the head for longer, the maintainer may have been unable to write it.
const LONGEST_GAP: Duration = Duration::from_secs(3);

pub struct Succession {
    pub process: Uuid,
    watch: Option<Watch>,
}

/// Another maintainer, as it has been on each reading of the head between two times.
#[derive(Clone, Copy)]
struct Watch {
    maintainer: Maintainer,
    first_seen: Instant,
    last_seen: Instant,
}

impl Succession {
    pub fn new() -> Self {
        Self { process: Uuid::new_v4(), watch: None }
    }

    /// Takes in a fresh reading of the head, and returns whether this process may be the maintainer.
    pub fn may_maintain(&mut self, stored: Option<Maintainer>, lead: Lead, now: Instant) -> bool {
        let Some(maintainer) = stored.filter(|it| it.process != self.process) else { return true };
        let is_unbroken =
            |watch: &Watch| watch.maintainer == maintainer && now - watch.last_seen <= LONGEST_GAP;
        let first_seen = self.watch.filter(is_unbroken).map_or(now, |watch| watch.first_seen);
        self.watch = Some(Watch { maintainer, first_seen, last_seen: now });
        now - first_seen >= patience(lead)
    }
}

/// How long a maintainer may write nothing before it counts as gone.
pub fn patience(lead: Lead) -> Duration {
    if lead == Lead::Starting { SILENT_WHILE_STARTING } else { SILENT_LEADER }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_a_silence_that_was_watched_throughout_ends_a_maintainer() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let beat = |process, second| {
            Some(Maintainer { process, alive_at: SystemTime::UNIX_EPOCH + Duration::from_secs(second) })
        };
        let mut succession = Succession::new();
        assert!(succession.may_maintain(None, Lead::Active, at(0)));
        assert!(succession.may_maintain(beat(succession.process, 0), Lead::Active, at(0)));

        let mut look =
            |alive_at, second| succession.may_maintain(beat(Uuid::nil(), alive_at), Lead::Active, at(second));
        assert!((0..30).all(|second| !look(second / 3, second)), "it writes");
        assert!((60..70).all(|second| !look(9, second)), "Nomad was away");
        assert!(look(9, 70));
    }
}
