//! The engine inside a host's own tokio and axum process. Agents and the `nomad` CLI can use its address.
//!
//! ```sh
//! cargo run --example axum_host -- 127.0.0.1:4646 data/host
//! curl -X PUT 127.0.0.1:4646/retire/NODE
//! ```

use std::{error::Error, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    routing::put,
};
use unmoor::{Config, Drain, Engine};

/// The host's own route, which answers once the drain has ended. Guarding it is up to the host.
async fn retire(State(engine): State<Arc<Engine>>, Path(node): Path<String>) -> (StatusCode, String) {
    let mut drain = Drain::nodes([&node]);
    drain.deadline = Some(Duration::from_secs(600));
    let outcome = async {
        engine.drain(&drain).await?;
        engine.drain_ended(&node).await
    };
    match outcome.await {
        Ok(node) => (StatusCode::OK, format!("{} is {:?}\n", node.name, node.state)),
        Err(error) => (StatusCode::BAD_REQUEST, format!("{error}\n")),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let argument = |at: usize| std::env::args().nth(at).ok_or("usage: axum_host ADDRESS DATA_DIR");
    let listener = tokio::net::TcpListener::bind(argument(1)?).await?;
    let engine = Arc::new(Engine::start(Config::default(), argument(2)?)?);

    let mut events = engine.events();
    tokio::spawn(async move {
        while let Some(event) = events.next().await {
            println!("{event:?}");
        }
    });

    let own = Router::new().route("/retire/{node}", put(retire)).with_state(engine.clone());
    let app = own.merge(engine.router(listener.local_addr()?)?);
    tokio::select! {
        served = axum::serve(listener, app) => Ok(served?),
        stopped = tokio::signal::ctrl_c() => Ok(stopped?),
    }
}
