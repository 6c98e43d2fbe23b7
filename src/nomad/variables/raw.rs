//! Reads and writes single variables. They are all in the default namespace, so that every operator finds them.

use std::collections::BTreeMap;

use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::json;
use unmoor_state::model::DEFAULT_NAMESPACE;

use crate::{
    api::{Error, ErrorKind},
    client::ClientError,
    nomad::{api::Nomad, rights},
};

pub type Items = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Variable {
    pub path: String,
    pub items: Items,
    pub modify_index: u64,
    pub modify_time: i64,
}

fn request(nomad: &Nomad, method: Method, path: &str) -> RequestBuilder {
    let parts: Vec<&str> = ["var"].into_iter().chain(path.split('/')).collect();
    nomad.request(method, DEFAULT_NAMESPACE, &parts)
}

fn explained(error: ClientError, capability: &str) -> Error {
    if error.is_no_route() {
        return Error::new(
            ErrorKind::Conflict,
            "this Nomad has no variables; unmoor needs Nomad 1.4 or later",
        );
    }
    if error.status() == Some(StatusCode::FORBIDDEN) {
        return rights::lacks(&format!(
            "the capability {capability} for the variables at \"unmoor/*\" in namespace \"default\""
        ));
    }
    error.into()
}

pub async fn read(nomad: &Nomad, path: &str) -> Result<Option<Variable>, Error> {
    match nomad.send(request(nomad, Method::GET, path)).await {
        Ok((variable, _)) => Ok(Some(variable)),
        Err(error) if error.status() == Some(StatusCode::NOT_FOUND) && !error.is_no_route() => Ok(None),
        Err(error) => Err(explained(error, "read")),
    }
}

/// The paths that start with `prefix`.
pub async fn list(nomad: &Nomad, prefix: &str) -> Result<Vec<String>, Error> {
    let request = nomad.request(Method::GET, DEFAULT_NAMESPACE, &["vars"]).query(&[("prefix", prefix)]);
    let (found, _) =
        nomad.send::<Option<Vec<Variable>>>(request).await.map_err(|it| explained(it, "list"))?;
    Ok(found.into_iter().flatten().map(|variable| variable.path).collect())
}

pub async fn put(nomad: &Nomad, path: &str, items: Items) -> Result<(), Error> {
    let request = request(nomad, Method::PUT, path).json(&json!({ "Items": items }));
    nomad.send::<Variable>(request).await.map(drop).map_err(|error| explained(error, "write"))
}

/// Returns the new index, or `None` if the variable is no longer at `index`. With 0, it must not exist.
pub async fn put_if_unchanged(
    nomad: &Nomad,
    path: &str,
    index: u64,
    items: Items,
) -> Result<Option<u64>, Error> {
    let request = request(nomad, Method::PUT, path).query(&[("cas", index)]).json(&json!({ "Items": items }));
    match nomad.send::<Variable>(request).await {
        Ok((variable, _)) => Ok(Some(variable.modify_index)),
        Err(error) if error.status() == Some(StatusCode::CONFLICT) => Ok(None),
        Err(error) => Err(explained(error, "write")),
    }
}

pub async fn delete(nomad: &Nomad, path: &str) -> Result<(), Error> {
    nomad
        .send_ignoring_reply(request(nomad, Method::DELETE, path))
        .await
        .map_err(|error| explained(error, "destroy"))
}

pub async fn wait_for_change(nomad: &Nomad, path: &str, index: u64) -> Result<(), ClientError> {
    // The listing is small, unlike the variable.
    let request = nomad.request(Method::GET, DEFAULT_NAMESPACE, &["vars"]).query(&[("prefix", path)]);
    nomad.wait_for_change(request, index).await
}
