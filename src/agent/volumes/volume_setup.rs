//! Gets an allocation its volumes: claims each from the server, then mounts it.

use std::{sync::Arc, time::Duration};

use reqwest::Method;
use tokio::{sync::watch, time::sleep};
use unmoor_state::model::{AllocId, Code, scrub};

use crate::{
    agent::{
        context::Context,
        local_state::{desired::DesiredAlloc, layout::Digest},
    },
    client::ClientError,
    csi::code_of,
    wire::protocol::{ClaimRequest, Grant},
};

/// The first wait is short, so that the reason for a long one soon shows among the task's events.
const FIRST_CLAIM_WAIT: Duration = Duration::from_secs(1);
const CLAIM_WAIT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(250);
/// With a pause that doubles, these take about a minute. Another node may then do better.
const MOUNT_ATTEMPTS: u32 = 9;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSetup {
    Waiting(Option<String>),
    Ready,
    Failed(String),
}

pub fn are_mounted(context: &Context, alloc: AllocId, desired: &DesiredAlloc) -> bool {
    desired
        .volumes
        .iter()
        .all(|volume| context.is_mounted(&Digest::of(&desired.spec.namespace, &volume.id), alloc))
}

pub async fn mount_all(
    context: Arc<Context>,
    alloc: AllocId,
    desired: DesiredAlloc,
    setup: watch::Sender<VolumeSetup>,
) {
    let report_wait = |reason: String| {
        setup.send_replace(VolumeSetup::Waiting(Some(reason)));
    };
    for volume in &desired.volumes {
        if let Err(reason) =
            claim_and_mount(&context, alloc, &desired.spec.namespace, &volume.id, &report_wait).await
        {
            setup.send_replace(VolumeSetup::Failed(reason));
            return;
        }
    }
    setup.send_replace(VolumeSetup::Ready);
}

async fn claim_and_mount(
    context: &Arc<Context>,
    alloc: AllocId,
    namespace: &str,
    id: &str,
    report_wait: &impl Fn(String),
) -> Result<(), String> {
    let digest = Digest::of(namespace, id);
    let mut attempts = 0;
    while !context.is_mounted(&digest, alloc) {
        let grant = claim(context, alloc, id, report_wait).await;
        let mount = {
            let context = context.clone();
            let digest = digest.clone();
            let grant = grant.clone();
            async move { context.mount(&digest, alloc, &grant).await }
        };
        // A task of its own: a mount that is dropped halfway could land after the unmount.
        let mounted = tokio::spawn(mount).await;
        let Err(status) = mounted.map_err(|error| error.to_string())? else { break };
        let code = code_of(&status);
        let message = scrub(status.message(), &grant.secrets, &grant.mount_flags);
        let reason = format!("cannot mount volume {id}: {code}: {message}");
        attempts += 1;
        let is_permanent = code.is_final() || code == Code::FailedPrecondition;
        if is_permanent || attempts == MOUNT_ATTEMPTS {
            return Err(reason);
        }
        report_wait(reason);
        sleep(RETRY * (1 << (attempts - 1))).await;
    }
    Ok(())
}

async fn claim(context: &Context, alloc_id: AllocId, id: &str, report_wait: &impl Fn(String)) -> Grant {
    let body = ClaimRequest { alloc_id, volume_id: id.into() };
    let mut wait = FIRST_CLAIM_WAIT;
    loop {
        context.until_accepted().await;
        let request = context
            .request(Method::PUT, &["claims"])
            .query(&[("wait", format!("{}s", wait.as_secs()))])
            .json(&body);
        let asked_at = tokio::time::Instant::now();
        match context.client.send(request).await {
            Ok((grant, _)) => return grant,
            Err(ClientError::Refused { text, .. }) => report_wait(text),
            Err(error) => report_wait(error.to_string()),
        }
        wait = CLAIM_WAIT;
        tokio::time::sleep_until(asked_at + RETRY).await;
    }
}
