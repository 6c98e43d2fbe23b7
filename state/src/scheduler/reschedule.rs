//! When a failed allocation is tried again.

use std::time::Duration;

use crate::model::{Attempt, DelayFunction, Reschedule, Timestamp};

/// A replacement that is due this soon is made at once.
pub(crate) const DUE_WITHIN: Duration = Duration::from_secs(1);

/// How long after `failed_at` the next attempt comes, or `None` if the policy allows no more.
pub(super) fn delay(policy: &Reschedule, attempts: &[Attempt], failed_at: Timestamp) -> Option<Duration> {
    let recent = attempts.iter().filter(|attempt| failed_at.since(attempt.at) < policy.interval).count();
    if !policy.unlimited && recent >= policy.attempts as usize {
        return None;
    }
    let (grown, last) = match (policy.growth, attempts) {
        (DelayFunction::Exponential, [.., last]) => (last.delay.saturating_mul(2), last),
        // A series that went back to its start begins again with two equal delays.
        (DelayFunction::Fibonacci, [.., before, last]) if before.delay <= last.delay => {
            (before.delay.saturating_add(last.delay), last)
        }
        _ => return Some(policy.delay),
    };
    if grown <= policy.max_delay {
        return Some(grown.max(policy.delay));
    }
    // An allocation that outlived the longest delay starts the series over.
    if failed_at.since(last.at) > policy.max_delay {
        return Some(policy.delay);
    }
    Some(policy.max_delay)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{AllocId, JobKind, NodeId};

    /// The delays, in seconds, of allocations that each run for the given time and fail.
    fn series(policy: Reschedule, lifetimes: &[u64]) -> Vec<u64> {
        let mut attempts = Vec::new();
        let mut now = Timestamp::EPOCH;
        for lifetime in lifetimes {
            now = now + Duration::from_secs(*lifetime);
            let Some(delay) = delay(&policy, &attempts, now) else { break };
            now = now + delay;
            attempts.push(Attempt { at: now, delay, alloc: AllocId::MIN, node: NodeId::MIN });
        }
        attempts.iter().map(|attempt| attempt.delay.as_secs()).collect()
    }

    #[test]
    fn delays_grow_to_the_cap_and_start_over_after_a_long_life() {
        let policy = |growth| Reschedule {
            growth,
            delay: Duration::from_secs(5),
            max_delay: Duration::from_secs(30),
            ..Reschedule::default_for(JobKind::Service)
        };
        let lifetimes = [1, 1, 1, 1, 1, 1, 1, 31, 1, 1];
        assert_eq!(series(policy(DelayFunction::Constant), &lifetimes), [5; 10]);
        assert_eq!(
            series(policy(DelayFunction::Exponential), &lifetimes),
            [5, 10, 20, 30, 30, 30, 30, 5, 10, 20]
        );
        assert_eq!(
            series(policy(DelayFunction::Fibonacci), &lifetimes),
            [5, 5, 10, 15, 25, 30, 30, 5, 5, 10]
        );
    }

    #[test]
    fn only_attempts_within_the_interval_are_counted() {
        let policy = Reschedule {
            attempts: 2,
            interval: Duration::from_secs(60),
            ..Reschedule::default_for(JobKind::Batch)
        };
        assert_eq!(series(policy, &[1, 1, 1]).len(), 2);
        assert_eq!(series(policy, &[1, 1, 55]).len(), 3);
        assert_eq!(series(Reschedule { attempts: 0, ..policy }, &[1]).len(), 0);
    }
}
