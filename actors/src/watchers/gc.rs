//! The collector: forgets what is over, a small batch at a time.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;
use unmoor_state::{
    command::Command,
    gc::{GcKind, GcThresholds, garbage},
    model::{Key, Refusal, State, Timestamp},
    scheduler::Draft,
    volume::VolumeCommand,
};

use super::{Planned, Watcher};
use crate::{ActorKind, EngineContext, ReconcileKey, SubmitError, settings::count};

/// Between batches, the writer and the actors' thread belong to everyone else.
const PAUSE: Duration = Duration::from_millis(5);

macro_rules! settings {
    ($($key:ident: $minutes:expr,)*) => {
        /// The `[gc]` section.
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct GcSettings {
            pub batch_size: NonZeroU32,
            $(#[serde(with = "humantime_serde")] pub $key: Duration,)*
        }

        impl Default for GcSettings {
            fn default() -> Self {
                Self { batch_size: count(256), $($key: Duration::from_secs(60 * $minutes),)* }
            }
        }
    };
}

settings! {
    eval_threshold: 60,
    batch_eval_threshold: 24 * 60,
    eval_interval: 5,
    job_threshold: 4 * 60,
    job_interval: 5,
    deployment_threshold: 60,
    deployment_interval: 5,
    node_threshold: 24 * 60,
    node_interval: 5,
    plugin_threshold: 60,
    plugin_interval: 5,
    claim_threshold: 5,
    claim_interval: 5,
    token_threshold: 60,
    token_interval: 5,
}

impl GcSettings {
    /// With its key.
    pub(crate) fn interval(&self, sweep: GcKind) -> (Duration, &'static str) {
        match sweep {
            GcKind::Jobs => (self.job_interval, "gc.job_interval"),
            GcKind::Evals => (self.eval_interval, "gc.eval_interval"),
            GcKind::Deployments => (self.deployment_interval, "gc.deployment_interval"),
            GcKind::Plugins => (self.plugin_interval, "gc.plugin_interval"),
            GcKind::Claims => (self.claim_interval, "gc.claim_interval"),
            GcKind::Tokens => (self.token_interval, "gc.token_interval"),
            GcKind::Nodes => (self.node_interval, "gc.node_interval"),
        }
    }

    fn ages(&self, now: Timestamp) -> GcThresholds {
        GcThresholds {
            now,
            job: self.job_threshold,
            eval: self.eval_threshold,
            batch_eval: self.batch_eval_threshold,
            deployment: self.deployment_threshold,
            plugin: self.plugin_threshold,
            claim: self.claim_threshold,
            token: self.token_threshold,
            node: self.node_threshold,
        }
    }

    fn batch(&self, state: &State, sweep: GcKind, ages: GcThresholds) -> Option<Command> {
        let keys: Vec<Key> = garbage(state, sweep, &ages).take(self.batch_size.get() as usize).collect();
        (!keys.is_empty()).then_some(Command::Collect { keys, ages })
    }
}

#[derive(Clone, Default)]
pub(crate) struct Collector;

impl Watcher for Collector {
    const ROLE: ActorKind = ActorKind::Collector;
    const IS_WOKEN_BY_CHANGES: bool = false;

    fn share(_: &State) -> Vec<ReconcileKey> {
        GcKind::ALL.map(ReconcileKey::Garbage).into()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        subject: &ReconcileKey,
        context: &EngineContext,
    ) -> Result<Planned, Refusal> {
        let (&ReconcileKey::Garbage(sweep), gc) = (subject, &context.settings().gc) else {
            return Ok(Planned::default());
        };
        let command = gc.batch(&draft.state, sweep, gc.ages(draft.now));
        let pause = if command.is_some() { PAUSE } else { gc.interval(sweep).0 };
        Ok(Planned { command, revisit_at: Some(draft.now + pause), ..Planned::default() })
    }
}

impl EngineContext {
    /// Retries every failed storage call, and forgets all that is over by now, however young.
    pub async fn collect_now(&self) -> Result<(), SubmitError> {
        let (ages, gc) =
            (GcThresholds { now: self.clock.now(), ..GcThresholds::default() }, &self.settings().gc);
        self.store.submit(VolumeCommand::RetryCalls).await?;
        // Forgetting one record can free another, so it goes round until a round finds nothing.
        let mut has_found = true;
        while std::mem::take(&mut has_found) {
            for sweep in GcKind::ALL {
                while let Some(command) = gc.batch(&self.store.snapshot(), sweep, ages) {
                    has_found = true;
                    self.store.submit(command).await?;
                }
            }
        }
        Ok(())
    }
}
