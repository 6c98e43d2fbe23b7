//! The routes that `unmoor drain`, `fleet`, `status`, `explain`, `fence`, `history` and the page call, for a Nomad cluster.
//!
//! They answer as unmoor's own server does. An attached server serves them, and a command that finds only Nomad calls
//! them in its own process. There is no other route, so nothing here can run a job.

mod attachment;
mod configs;
mod drains;
mod explain;
mod fence;
mod fleet;
mod forecast;
mod history;
mod leading;
mod lookup;
mod metrics;
mod needed_details;
mod page;
mod releases;
mod serverless;
mod status;
mod succession;
mod waits;
mod wording;
mod work;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

pub use attachment::Attachment;
use attachment::Running;
use axum::{
    Router,
    body::Bytes,
    extract::{FromRequest, Request, State},
    routing::{get, put},
};
use serde::de::DeserializeOwned;
use serde_json::json;
pub use serverless::Serverless;
use wording::{Wording, error_with_names, not_followed};

use super::{
    cluster::{Cluster, Described, Kind},
    rights::{Caller, Rights, TO_PLAN},
    variables,
};
use crate::{
    api::{Drain, Error, ErrorKind, Mode},
    config::Config,
    engine::Engine,
    server::{ApiResult, QueryParams, json, read_body, secret_in},
    text::clipped,
    wire::history::USER_HEADER,
};

const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callers {
    ThisProcess,
    /// Each request is held to the rights of its own Nomad token.
    OverHttp,
}

#[derive(Clone)]
struct Service {
    attachment: Arc<Attachment>,
    callers: Callers,
}

/// One request, whose caller may read all of the cluster.
struct Call {
    attachment: Arc<Attachment>,
    callers: Callers,
    rights: Rights,
    /// The caller, for the history.
    who: String,
    query: QueryParams,
    body: Bytes,
}

impl FromRequest<Service> for Call {
    type Rejection = Error;

    async fn from_request(request: Request, service: &Service) -> Result<Self, Error> {
        let attachment = service.attachment.clone();
        let (parts, body) = request.into_parts();
        let caller = match service.callers {
            Callers::ThisProcess => attachment.own.clone(),
            Callers::OverHttp => Caller::of(&attachment.nomad().as_caller(secret_in(&parts.headers))).await?,
        };
        caller.rights.require_reading()?;
        let user = parts.headers.get(USER_HEADER).and_then(|user| user.to_str().ok());
        let who = caller.name(user.filter(|user| !user.is_empty()));
        let query = QueryParams::parse(&parts.uri)?;
        let body = read_body(body, MAX_BODY_BYTES, BODY_TIMEOUT).await?;
        Ok(Self { attachment, callers: service.callers, rights: caller.rights, who, query, body })
    }
}

impl Call {
    fn cluster(&self) -> &Cluster {
        &self.attachment.cluster
    }

    /// The caller must have the right, and so must the token with which this process acts.
    fn require(&self, check: impl Fn(&Rights) -> Result<(), Error>) -> Result<(), Error> {
        check(&self.rights)?;
        check(&self.attachment.own.rights).map_err(|error| {
            Error::new(error.kind(), format!("{error} (this is about the server's own token)"))
        })
    }

    fn parse_body<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let body: &[u8] = if self.body.is_empty() { b"{}" } else { &self.body };
        serde_json::from_slice(body).map_err(|error| {
            Error::invalid(format!("the body is invalid: {}", clipped(&error.to_string(), 256)))
        })
    }

    async fn change<T, F>(&self, change: impl Fn(Engine) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.require(|rights| self.attachment.check_may_move(rights))?;
        let reason = self.query.text("reason").unwrap_or_default();
        let as_caller = |engine: Engine| change(engine.acting_as(&self.who, reason));
        self.attachment.change(as_caller).await.map_err(|error| self.with_names(&error))
    }

    /// The IDs of the drain's nodes. The engine is given whatever the drain reads of them.
    async fn nodes_to_drain(&self, drain: &Drain) -> Result<BTreeSet<String>, Error> {
        let servers_own = [("--hook", &drain.hook), ("--gate", &drain.gate), ("--window", &drain.window)];
        if self.callers == Callers::ThisProcess
            && let Some((flag, _)) = servers_own.iter().find(|(_, name)| name.is_some())
        {
            return Err(Error::invalid(format!(
                "{flag} names a part of a server's configuration, and this command is talking to Nomad itself; point it \
                 at an attached server (`unmoor server` with `[attach] nomad`), with --address or UNMOOR_ADDR"
            )));
        }
        let nodes = lookup::nodes(self.cluster(), drain).await?;
        if drain.by.is_some() || drain.expect_reboot {
            self.cluster().describe(Described::Only(nodes.clone())).await?;
        }
        Ok(nodes)
    }

    /// Gives a copy of the engine the details of these nodes, if it has rules that they may match.
    async fn describe_for_rules(&self, running: &Running, nodes: Described) -> Result<(), Error> {
        let has_rules =
            running.engine.inspect(|context, _| !context.settings().maintenance.rules.is_empty())?;
        if has_rules && !running.is_maintainer && self.cluster().outage().is_none() {
            self.cluster().describe(nodes).await?;
            running.engine.observed_state().await?;
        }
        Ok(())
    }

    fn with_names(&self, error: &Error) -> Error {
        if error.kind() == ErrorKind::Unavailable
            && let Some(outage) = self.cluster().outage()
        {
            return Error::unavailable(not_followed(&outage.why));
        }
        self.cluster().read(|view| error_with_names(view, error))
    }

    fn worded<T>(&self, running: &Running, word: impl FnOnce(&Wording<'_>) -> T) -> T {
        let outage = self.cluster().outage();
        let holds = running.adapter.holds();
        let fences = running.fence_waits();
        let unreleased = running.notes().unreleased;
        self.cluster().read(|view| word(&Wording { view, holds: &holds, outage, fences, unreleased }))
    }
}

pub fn router(attachment: Arc<Attachment>, callers: Callers) -> Router {
    Router::new()
        .route("/v1/unmoor/status", get(status::show))
        .route("/v1/unmoor/changes", get(page::changes))
        .route("/v1/unmoor/nodes", get(page::nodes))
        .route("/v1/unmoor/work", get(work::show))
        .route("/v1/unmoor/drain", get(drains::progress).put(drains::start).delete(drains::cancel))
        .route("/v1/unmoor/drain/forecast", get(forecast::show))
        .route("/v1/unmoor/fence/{node}", put(fence::declare))
        .route("/v1/unmoor/history", get(history::list))
        .route("/v1/unmoor/fleet", get(fleet::list))
        .route("/v1/unmoor/fleet/{id}", get(fleet::show))
        .route("/v1/unmoor/fleet/{id}/pause", put(fleet::pause))
        .route("/v1/unmoor/fleet/{id}/resume", put(fleet::resume))
        .route("/v1/unmoor/fleet/{id}/cancel", put(fleet::cancel))
        .route("/v1/unmoor/fleet/{id}/step/{node}", put(fleet::step))
        .route("/v1/unmoor/explain/node/{id}", get(explain::node))
        .route("/v1/unmoor/explain/alloc/{id}", get(explain::alloc))
        .route("/v1/unmoor/explain/job/{id}", get(explain::job))
        .route("/v1/unmoor/explain/volume/{id}", get(explain::volume))
        .route("/v1/agent/health", get(health))
        .route("/v1/metrics", get(metrics::show))
        .fallback(no_route)
        .with_state(Service { attachment, callers })
}

/// It needs no token, so it gives no detail.
async fn health(State(service): State<Service>) -> ApiResult {
    if service.attachment.cluster.outage().is_some() {
        return Err(Error::unavailable("Nomad cannot be followed; see the server's log"));
    }
    json(json!({ "server": { "ok": true, "message": "ok" } }), 1)
}

async fn no_route() -> Error {
    Error::not_found(
        "on a Nomad cluster, unmoor serves only `drain`, `fleet`, `status`, `explain`, `fence`, `history` and /ui; ask Nomad for the rest",
    )
}

impl Attachment {
    /// Whether Nomad checks tokens, and so whether this server does.
    pub fn has_access_control(&self) -> bool {
        !matches!(self.own.rights, Rights::Unchecked)
    }

    /// A server whose token cannot move work could never carry a drain on.
    pub fn check_may_lead(&self) -> Result<(), Error> {
        self.check_may_move(&self.own.rights)
    }

    /// Refuses a hook that cannot be run here, and a token that could not follow the fencing hook up.
    pub fn check_config(&self, config: &Config) -> Result<(), Error> {
        let policy = &config.settings.maintenance;
        crate::hooks::check(policy, &[])?;
        configs::for_engine(config.clone()).check_for(Mode::Attached)?;
        if policy.fencing.is_none() {
            return Ok(());
        }
        let namespaces: BTreeSet<_> =
            self.cluster.read(|view| view.volumes.keys().map(|volume| volume.namespace.clone()).collect());
        let checked =
            namespaces.iter().try_for_each(|namespace| self.own.rights.require_volume_write(namespace));
        checked
            .map_err(|error| Error::new(error.kind(), format!("{error} ([fencing] needs it to free claims)")))
    }

    /// A server may take the lead with nobody there to see it fail.
    pub async fn check_may_store(&self) -> Result<(), Error> {
        variables::check_rights(self.nomad()).await
    }

    /// Whoever leads carries on every drain, and work can land on any node. So this covers all the work that runs.
    fn check_may_move(&self, rights: &Rights) -> Result<(), Error> {
        rights.require_node_write()?;
        for job in
            self.cluster.read(|view| view.jobs.clone()).values().filter(|job| job.kind() != Kind::Batch)
        {
            let namespace = &job.seen.namespace;
            rights.require_in(namespace, &["alloc-lifecycle"])?;
            if job.kind() == Kind::Service {
                rights.require_in(namespace, TO_PLAN)?;
            }
            if job.groups().any(|group| job.starts_first(group)) {
                rights.require_in(namespace, &["scale-job", "submit-job"])?;
            }
        }
        Ok(())
    }
}
