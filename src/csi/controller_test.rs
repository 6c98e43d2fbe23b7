//! What a controller's answers are taken to mean.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use axum::{Router, extract::Request, response::IntoResponse, routing::post};
use prost::Message;
use tokio::{net::UnixListener, time::Instant};
use tonic::{Status, server::Grpc};
use tonic_prost::ProstCodec;

use super::{Client, messages::*};
use crate::api::{CallKind, NewVolume, StorageAnswer, StorageCall, nodes::UNCONFIRMED};

/// Adds a controller's method that always gives `reply`.
fn answering(plugin: Router, method: &str, reply: impl Message + Clone + 'static) -> Router {
    let handler = move |request: Request| async move {
        let service = tower::service_fn(move |_: tonic::Request<Empty>| {
            std::future::ready(Ok::<_, Status>(tonic::Response::new(reply.clone())))
        });
        Grpc::new(ProstCodec::default()).unary(service, request).await.into_response()
    };
    plugin.route(&format!("/csi.v1.Controller/{method}"), post(handler))
}

async fn ask(plugin: Router, call: StorageCall) -> StorageAnswer {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("csi.sock");
    tokio::spawn(axum::serve(UnixListener::bind(&socket).unwrap(), plugin).into_future());
    let client = Client::new(socket.to_str().unwrap()).unwrap();
    client.control(&call, Instant::now() + Duration::from_secs(30)).await
}

#[tokio::test]
async fn a_validation_is_refused_only_with_a_reason() {
    let cases = [
        (Some(Confirmed::default()), "all is well", "OK", ""),
        (None, "", "OK", UNCONFIRMED),
        (None, "no blocks", "INVALID_ARGUMENT", "it does not confirm these capabilities: no blocks"),
    ];
    for (confirmed, message, code, shown) in cases {
        let reply = ValidateResponse { confirmed, message: message.into() };
        let plugin = answering(Router::new(), "ValidateVolumeCapabilities", reply);
        let answer =
            ask(plugin, StorageCall { kind: CallKind::ControllerValidate, ..Default::default() }).await;
        assert_eq!((&*answer.code, &*answer.message), (code, shown));
    }
}

#[tokio::test]
async fn a_snapshot_or_a_clone_needs_its_capability_even_if_the_plugin_would_ignore_it() {
    let snapshot = NewVolume { snapshot_id: "monday".into(), ..Default::default() };
    let clone = NewVolume { clone_id: "other".into(), ..Default::default() };
    let cases = [
        (&snapshot, capability_types::SNAPSHOTS, "OK"),
        (&snapshot, capability_types::CLONES, "INVALID_ARGUMENT"),
        (&clone, capability_types::CLONES, "OK"),
        (&clone, capability_types::SNAPSHOTS, "INVALID_ARGUMENT"),
    ];
    for (new, number, code) in cases {
        let capability_types =
            CapabilitiesResponse { all: vec![ServiceCapability { kind: Some(EnumValue { number }) }] };
        let created =
            CreateVolumeResponse { volume: Some(Volume { id: "made".into(), ..Volume::default() }) };
        let plugin = answering(Router::new(), "ControllerGetCapabilities", capability_types);
        let plugin = answering(plugin, "CreateVolume", created);
        let call =
            StorageCall { kind: CallKind::ControllerCreate, create: Some(new.clone()), ..Default::default() };
        let answer = ask(plugin, call).await;
        assert_eq!((&*answer.code, answer.source_supported), (code, code == "OK"), "{new:?}");
    }
}
