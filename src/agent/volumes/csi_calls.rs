//! Fetches the server's calls to storage plugins, carries them out and answers.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
};

use reqwest::Method;
use serde::de::IgnoredAny;
use tokio::{sync::watch, task::JoinSet, time::Instant};
use unmoor_state::model::{CallId, Code, PluginKind};

use super::unmount::MountSource;
use crate::{
    agent::{
        context::Context,
        local_state::layout::Digest,
        os::clock::{Uptime, sleep, timeout_at},
        session::connection::{POLL, RETRY},
    },
    api::{CallKind, StorageAnswer, StorageCall},
    csi::code_of,
    wire::protocol::DispatchedCall,
};

/// `reconnects` changes at each reconnect, by which time an open poll may be dead.
pub async fn serve(context: &Arc<Context>, mut reconnects: watch::Receiver<u64>) -> Infallible {
    let mut tasks = JoinSet::new();
    let mut is_first = true;
    loop {
        while tasks.try_join_next().is_some() {}
        let query = [("wait", format!("{}s", POLL.as_secs())), ("restarted", is_first.to_string())];
        let request = context.request(Method::GET, &["calls"]).query(&query).timeout(POLL + POLL / 4);
        let sent_at = Uptime::now();
        let calls: Vec<DispatchedCall> = tokio::select! {
            biased;
            reply = context.client.send(request) => match reply {
                Ok((calls, _)) => calls,
                Err(_) => {
                    tokio::select! { () = sleep(RETRY) => {}, _ = reconnects.changed() => {} }
                    continue;
                }
            },
            _ = reconnects.changed() => continue,
        };
        is_first = false;
        for DispatchedCall { id, term, held, call } in calls {
            // The reply may have lain in a buffer while this process was frozen, so the time counts from the request.
            let expires_at = sent_at + held.get() + call.timeout;
            // A call from an earlier term is from a leader that has been replaced.
            let known_term = context.term.fetch_max(term, Ordering::SeqCst);
            if known_term <= term {
                tasks.spawn(handle(context.clone(), id, call, expires_at));
            }
        }
    }
}

async fn handle(context: Arc<Context>, id: CallId, call: StorageCall, expires_at: Uptime) {
    let work = async {
        let deadline = Instant::now() + expires_at.since(Uptime::now());
        let answer = perform(&context, &call, deadline).await;
        let send = || {
            context
                .client
                .send::<IgnoredAny>(context.request(Method::PUT, &["calls", &id.to_string()]).json(&answer))
        };
        while send().await.is_err() {
            sleep(RETRY).await;
        }
    };
    // Past the deadline, the server no longer listens.
    let _ = timeout_at(expires_at, work).await;
}

async fn perform(context: &Context, call: &StorageCall, deadline: Instant) -> StorageAnswer {
    if call.kind != CallKind::NodeUnpublish {
        return match context.plugins.find(&call.plugin_id, PluginKind::controls) {
            Some((_, client)) => client.control(call, deadline).await,
            None => StorageAnswer::new(Code::Unavailable, "the controller does not run on this node"),
        };
    }
    let Ok(alloc) = call.alloc_id.parse() else {
        return StorageAnswer::new(Code::InvalidArgument, "the call names no allocation");
    };
    let source = MountSource { plugin: call.plugin_id.clone(), external_id: call.external_id.clone() };
    match context.unmount(&Digest::of(&call.namespace, &call.volume_id), alloc, Some(source), deadline).await
    {
        Ok(()) => StorageAnswer::new(Code::Ok, ""),
        // The server would take NOT_FOUND to mean that nothing is mounted.
        Err(status) if code_of(&status) == Code::NotFound => {
            StorageAnswer::new(Code::Internal, status.message())
        }
        Err(status) => StorageAnswer::new(code_of(&status), status.message()),
    }
}
