//! The operator who starts a fleet drain, runs its steps and decides what happens when it pauses.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use tokio::time::sleep;
use unmoor_state::{drain::FleetControl, model::FleetDrainId};

use super::{
    event::Event,
    node::SimNode,
    scenario::Churn,
    server_api::{FleetRequest, Request},
    world::World,
};
use crate::api::{DrainState, FleetDrain, FleetStatus};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often a paused fleet drain is simply resumed, before the operator cancels it or overrides the budgets.
const PLAIN_RESUMES: u32 = 2;

/// How far the operator has seen a node come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Waiting,
    Draining,
    Empty,
    StepBegun,
    Done,
}

struct Member {
    node: Rc<SimNode>,
    progress: Progress,
    is_fenced: bool,
}

struct Operator {
    world: Rc<World>,
    id: FleetDrainId,
    /// In the order of their turns.
    members: Vec<Member>,
    has_step: bool,
    /// How long a step takes, and the operator's answer to a pause.
    lasts: Duration,
    resumes: u32,
    /// When the server was last asked how far the fleet drain has come.
    polled_at: Duration,
}

/// Drains these nodes as one fleet drain, and puts them back into service.
pub async fn run(world: Rc<World>, mut nodes: Vec<Rc<SimNode>>, churn: Churn, lasts: Duration) {
    if nodes.is_empty() {
        return;
    }
    nodes.sort_by_key(|node| node.name());
    let request = FleetRequest {
        id: world.fresh_id(),
        nodes: nodes.iter().map(|node| node.id).collect(),
        deadline: churn.deadline,
        max_nodes: churn.parallel.unwrap_or(1),
        has_step: churn.step.unwrap_or(false),
        overrides_budgets: churn.override_budgets.unwrap_or(false),
        roll: None,
    };
    for node in &nodes {
        world.record(Event::FleetDrainAsked { node: node.number, deadline: request.deadline });
        if request.overrides_budgets {
            world.record(Event::BudgetsOverridden(node.number));
        }
    }
    let polled_at = world.now();
    if let Some(id) = start(&world, &request).await {
        let member =
            |node: &Rc<SimNode>| Member { node: node.clone(), progress: Progress::Waiting, is_fenced: false };
        let members = nodes.iter().map(member).collect();
        let has_step = request.has_step;
        Operator { world: world.clone(), id, members, has_step, lasts, resumes: 0, polled_at }.follow().await;
        sleep(lasts).await;
    } else {
        for node in &nodes {
            world.record(Event::DrainWithdrawn(node.number));
        }
    }
    for node in nodes {
        world.return_to_service(&node).await;
    }
}

async fn list(world: &World) -> Vec<FleetDrain> {
    loop {
        let (api, killed) = world.reach_server().await;
        if let Some(Ok(all)) = killed.run_until_cancelled(api.fleet_drains()).await {
            return all;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// `None` if the server refuses, as it does once it has collected one of the nodes.
async fn start(world: &World, request: &FleetRequest) -> Option<FleetDrainId> {
    let earlier: BTreeSet<String> = list(world).await.into_iter().map(|fleet| fleet.id).collect();
    // A repeat is refused if the first try has landed, so only the list tells.
    world.submit_ignoring_refusal(Request::StartFleetDrain(request.clone())).await;
    let first_node = request.nodes.first()?.to_string();
    let is_ours = |fleet: &FleetDrain| fleet.title.starts_with(&first_node) && !earlier.contains(&fleet.id);
    list(world).await.into_iter().find(is_ours)?.id.parse().ok()
}

impl Operator {
    async fn follow(mut self) {
        let id = self.id.to_string();
        let mut paused_at = None;
        loop {
            let asked_at = self.world.now();
            // Only one that has ended is ever collected.
            let Some(fleet) = list(&self.world).await.into_iter().find(|fleet| fleet.id == id) else { break };
            for position in 0..self.members.len() {
                self.note_progress(position, &fleet);
            }
            self.polled_at = asked_at;
            match fleet.status {
                FleetStatus::Complete | FleetStatus::Canceled => break,
                FleetStatus::Running => self.run_steps(&fleet).await,
                FleetStatus::Paused => {
                    if *paused_at.get_or_insert(asked_at) + self.lasts <= asked_at {
                        paused_at = None;
                        if self.answer_pause().await == FleetControl::Cancel {
                            break;
                        }
                    }
                }
            }
            sleep(POLL_INTERVAL).await;
        }
        for member in self.unfinished() {
            self.world.record(Event::DrainWithdrawn(member.node.number));
        }
    }

    fn unfinished(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| matches!(member.progress, Progress::Waiting | Progress::Draining))
    }

    fn note_progress(&mut self, position: usize, fleet: &FleetDrain) {
        if position + fleet.waiting >= self.members.len() {
            return;
        }
        let member = &mut self.members[position];
        let node = member.node.number;
        let state = state_in(fleet, &member.node);
        if member.progress == Progress::Waiting {
            member.progress = Progress::Draining;
            self.world.record(Event::FleetMemberDraining { node, since: self.polled_at });
        }
        if member.progress == Progress::Draining && matches!(state, None | Some(DrainState::Drained)) {
            member.progress = Progress::Empty;
            self.world.record(Event::DrainEnded { node, is_complete: true });
        }
        if member.progress == Progress::StepBegun && state.is_none() {
            member.progress = Progress::Done;
            self.world.record(Event::MadeEligible(node));
        }
    }

    async fn run_steps(&mut self, fleet: &FleetDrain) {
        if !self.has_step {
            return;
        }
        for member in &mut self.members {
            let node = member.node.clone();
            match state_in(fleet, &node) {
                Some(DrainState::Drained) if member.progress == Progress::Empty => {
                    let answer = self.world.submit(Request::BeginStep(self.id, node.id)).await;
                    if answer.is_ok() {
                        member.progress = Progress::StepBegun;
                        self.world.spawn_episode(|world| reboot(world, self.id, node, self.lasts));
                    }
                }
                // The fleet drain would wait for ever for a machine that does not come back.
                Some(DrainState::Returning) if node.is_dead.get() && !member.is_fenced => {
                    member.is_fenced = true;
                    self.world.submit_ignoring_refusal(Request::Fence(node.id)).await;
                }
                Some(DrainState::Returning) => member.is_fenced = false,
                _ => {}
            }
        }
    }

    async fn answer_pause(&mut self) -> FleetControl {
        self.resumes += 1;
        let control = if self.resumes <= PLAIN_RESUMES {
            FleetControl::Resume
        } else if self.world.chance(0.3) {
            FleetControl::Cancel
        } else {
            for member in self.unfinished() {
                self.world.record(Event::BudgetsOverridden(member.node.number));
            }
            FleetControl::ResumeAndOverrideBudgets
        };
        self.world.submit_ignoring_refusal(Request::ControlFleetDrain(self.id, control)).await;
        control
    }
}

/// `None` for a node that is not out.
fn state_in(fleet: &FleetDrain, node: &SimNode) -> Option<DrainState> {
    let id = node.id.to_string();
    fleet.out.iter().find(|out| out.id == id).map(|out| out.state)
}

async fn reboot(world: Rc<World>, fleet_drain: FleetDrainId, node: Rc<SimNode>, lasts: Duration) {
    node.disconnect_for(world.jitter(lasts)).await;
    world.submit_ignoring_refusal(Request::FinishStep(fleet_drain, node.id)).await;
}
