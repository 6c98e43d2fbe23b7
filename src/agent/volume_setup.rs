//! Gets an allocation its volumes: claims each from the server, then mounts it.

use std::{sync::Arc, time::Duration};

use reqwest::Method;
use tokio::{sync::watch, time::sleep};
use unmoor_state::model::{AllocId, Code, scrub};

use super::{Context, alloc::Orders, disk::Digest};
use crate::{
    client::ClientError,
    csi::code_of,
    wire::protocol::{ClaimRequest, Grant},
};

/// The first wait is short, so that the reason for a long one soon shows among the task's events.
const WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(20)];
const RETRY: Duration = Duration::from_millis(250);
/// With a pause that doubles, these take about a minute. Another node may then do better.
const MOUNT_ATTEMPTS: u32 = 9;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setup {
    Waiting(Option<String>),
    Ready,
    Failed(String),
}

pub fn are_mounted(context: &Context, alloc: AllocId, orders: &Orders) -> bool {
    orders
        .volumes
        .iter()
        .all(|volume| context.is_mounted(&Digest::of(&orders.spec.namespace, &volume.id), alloc))
}

pub async fn provide(context: Arc<Context>, alloc: AllocId, orders: Orders, setup: watch::Sender<Setup>) {
    let tell = |why: String| drop(setup.send_replace(Setup::Waiting(Some(why))));
    for volume in &orders.volumes {
        if let Err(why) = provide_one(&context, alloc, &orders.spec.namespace, &volume.id, &tell).await {
            setup.send_replace(Setup::Failed(why));
            return;
        }
    }
    setup.send_replace(Setup::Ready);
}

async fn provide_one(
    context: &Arc<Context>,
    alloc: AllocId,
    namespace: &str,
    id: &str,
    tell: &impl Fn(String),
) -> Result<(), String> {
    let (digest, mut attempts) = (Digest::of(namespace, id), 0);
    while !context.is_mounted(&digest, alloc) {
        let grant = claim(context, alloc, id, tell).await;
        let (own, volume, own_grant) = (context.clone(), digest.clone(), grant.clone());
        // A task of its own: a mount that is dropped halfway could land after the unmount.
        let mounted = tokio::spawn(async move { own.mount(&volume, alloc, &own_grant).await }).await;
        let Err(status) = mounted.map_err(|error| error.to_string())? else { break };
        let (code, message) = (code_of(&status), scrub(status.message(), &grant.secrets, &grant.mount_flags));
        let why = format!("cannot mount volume {id}: {code}: {message}");
        attempts += 1;
        if code.is_final() || code == Code::FailedPrecondition || attempts == MOUNT_ATTEMPTS {
            return Err(why);
        }
        tell(why);
        sleep(RETRY * (1 << (attempts - 1))).await;
    }
    Ok(())
}

async fn claim(context: &Context, alloc_id: AllocId, id: &str, tell: &impl Fn(String)) -> Grant {
    let (body, mut wait) = (ClaimRequest { alloc_id, volume_id: id.into() }, WAITS[0]);
    loop {
        context.until_accepted().await;
        let request = context
            .request(Method::PUT, &["claims"])
            .query(&[("wait", format!("{}s", wait.as_secs()))])
            .json(&body);
        let asked_at = tokio::time::Instant::now();
        match context.client.send(request).await {
            Ok((grant, _)) => return grant,
            Err(ClientError::Refused { text, .. }) => tell(text),
            Err(error) => tell(error.to_string()),
        }
        wait = WAITS[1];
        tokio::time::sleep_until(asked_at + RETRY).await;
    }
}
