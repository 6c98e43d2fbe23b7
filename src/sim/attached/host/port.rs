//! The host's side of the `Orchestrator` port, where calls are held up, lost, and left with no answer.

use std::{future::pending, panic::resume_unwind, time::Duration};

use tokio::{sync::oneshot, time::sleep};

use super::{Host, HostStep, SharedHost, Step, actions::Delivery};
use crate::{
    api::attach::{Action, Answer, BoxError, Observation, Orchestrator},
    sim::attached::event::{Call, Event, Outcome},
};

/// The longest that a call takes if it is not slow.
const LATENCY: Duration = Duration::from_millis(20);

/// A way for a call to end with no answer.
#[derive(Clone, Copy)]
enum Breakdown {
    Error,
    Panic,
    Hang,
}

impl Breakdown {
    async fn happen<T>(self) -> Result<T, BoxError> {
        match self {
            Self::Error => Err("the connection was reset".into()),
            // Unlike `panic!`, this prints nothing.
            Self::Panic => resume_unwind(Box::new("a bug of the host's")),
            Self::Hang => pending().await,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Error => "an error",
            Self::Panic => "a panic",
            Self::Hang => "none",
        }
    }
}

/// What the engine gets for its call.
enum Reply {
    Awaited(oneshot::Receiver<Answer>),
    AcceptedUnseen,
    Broken(Breakdown),
}

impl Orchestrator for SharedHost {
    async fn perform(&self, action: Action) -> Result<Answer, BoxError> {
        let reply = self.lock().receive(action);
        match reply {
            Reply::Awaited(answer) => Ok(answer.await?),
            Reply::AcceptedUnseen => Ok(Answer::accepted()),
            Reply::Broken(breakdown) => breakdown.happen().await,
        }
    }

    async fn inspect(&self, node: &str) -> Result<Vec<Observation>, BoxError> {
        let (listing, breakdown, delay) = {
            let mut host = self.lock();
            host.record(Event::Inspected { node: node.into() });
            (host.cluster.observations(), host.draw_breakdown(), host.draw_delay())
        };
        // The listing ages on its way.
        sleep(delay).await;
        match breakdown {
            Some(breakdown) => breakdown.happen().await,
            None => Ok(listing),
        }
    }
}

impl Host {
    fn receive(&mut self, action: Action) -> Reply {
        self.actions.calls += 1;
        let call = Call { number: self.actions.calls, action };
        let number = call.number;
        self.record(Event::Asked(call.clone()));
        let reply = self.route(call);
        match reply {
            Reply::Awaited(_) => {}
            Reply::AcceptedUnseen => self.record(Event::Answered { call: number, answer: "accepted" }),
            Reply::Broken(how) => self.record(Event::Answered { call: number, answer: how.name() }),
        }
        reply
    }

    fn route(&mut self, call: Call) -> Reply {
        let faults = self.scenario.host.faults.clone();
        if let Some(downtime) = self.actions.kill_in_call.take() {
            self.schedule(Duration::ZERO, Step::KillEngine { downtime });
            if self.rng.bool() {
                self.lose(call);
            } else {
                self.deliver(call, None);
            }
            return Reply::Broken(Breakdown::Hang);
        }
        if let Some(breakdown) = self.draw_breakdown() {
            self.lose(call);
            return Reply::Broken(breakdown);
        }
        if self.is_hit(faults.lost_action) {
            self.lose(call);
            return Reply::AcceptedUnseen;
        }
        if self.is_hit(faults.lost_answer) {
            self.deliver(call, None);
            return Reply::Broken([Breakdown::Error, Breakdown::Panic, Breakdown::Hang][self.rng.usize(..3)]);
        }
        if self.is_hit(faults.queued) {
            let delay = self.up_to(self.scenario.host.action_delay);
            self.schedule_own(delay, HostStep::Handle(Delivery { call, is_late: true, reply: None }));
            return Reply::AcceptedUnseen;
        }
        let (reply, answer) = oneshot::channel();
        self.deliver(call, Some(reply));
        Reply::Awaited(answer)
    }

    fn lose(&mut self, call: Call) {
        self.record(Event::Handled(call, Outcome::NoEffect));
    }

    fn deliver(&mut self, call: Call, reply: Option<oneshot::Sender<Answer>>) {
        let delay = self.draw_delay();
        self.schedule_own(delay, HostStep::Handle(Delivery { call, is_late: delay > LATENCY, reply }));
    }

    fn draw_delay(&mut self) -> Duration {
        let is_slow = self.is_hit(self.scenario.host.faults.slow);
        self.up_to(if is_slow { self.scenario.host.action_delay } else { LATENCY })
    }

    fn draw_breakdown(&mut self) -> Option<Breakdown> {
        let faults = &self.scenario.host.faults;
        let shares = [
            (Breakdown::Error, faults.error),
            (Breakdown::Panic, faults.panic),
            (Breakdown::Hang, faults.hang),
        ];
        shares.into_iter().find(|(_, share)| self.is_hit(*share)).map(|(breakdown, _)| breakdown)
    }
}
