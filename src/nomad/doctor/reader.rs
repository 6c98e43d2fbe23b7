//! GET requests that note what they were not allowed to see.

use std::{cell::RefCell, collections::BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Method, StatusCode};
use serde::de::{DeserializeOwned, IgnoredAny};

use unmoor_state::model::JobKey;

use crate::{
    client::{Client, ClientError},
    nomad::{api::Nomad, cluster::Job, rights::Caller, seen},
};

/// Far below the 100 connections that Nomad allows one client.
const CONCURRENT_REQUESTS: usize = 8;

/// How much of the cluster the token may read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Visibility {
    Full,
    #[default]
    Partial,
}

pub struct Reader<'a> {
    pub client: &'a Client,
    unseen: RefCell<BTreeSet<String>>,
}

impl<'a> Reader<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, unseen: RefCell::default() }
    }

    pub fn unseen(&self) -> Vec<String> {
        self.unseen.borrow().iter().cloned().collect()
    }

    /// `None` if the token may not read `what`.
    pub fn permitted<T>(&self, what: &str, reply: Result<T, ClientError>) -> Result<Option<T>, ClientError> {
        match reply {
            Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => {
                self.unseen.borrow_mut().insert(what.into());
                Ok(None)
            }
            reply => reply.map(Some),
        }
    }

    /// Of all namespaces.
    pub async fn list<T: DeserializeOwned>(
        &self,
        what: &str,
        filters: &[(&str, &str)],
    ) -> Result<Option<Vec<T>>, ClientError> {
        self.permitted(
            &format!("the {what}"),
            self.client.list(&[what], &[filters, &[("namespace", "*")]].concat()).await,
        )
    }

    /// The records with these namespaces and IDs, less any that have gone meanwhile.
    pub async fn each<T: DeserializeOwned>(
        &self,
        path: &[&str],
        keys: impl Iterator<Item = (&str, &str)>,
    ) -> Result<Vec<T>, ClientError> {
        let one = async |(namespace, id): (&str, &str)| {
            let request =
                self.client.request(Method::GET, &[path, &[id]].concat()).query(&[("namespace", namespace)]);
            match self.client.send(request).await {
                Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
                reply => self.permitted(
                    &format!("some {}s in namespace {namespace}", path[0]),
                    reply.map(|(record, _)| record),
                ),
            }
        };
        let found: Vec<Option<T>> =
            stream::iter(keys).map(one).buffered(CONCURRENT_REQUESTS).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Less any that have gone meanwhile.
    pub async fn jobs(&self, keys: BTreeSet<JobKey>) -> Result<Vec<seen::Job>, ClientError> {
        let nomad = Nomad::new(self.client);
        let one = async |key: JobKey| {
            let what = format!("some jobs in namespace {}", key.namespace);
            let json = self.permitted(&what, nomad.find_job(&key).await)?.flatten();
            json.map(|json| Ok::<_, ClientError>(Job::parse(json)?.seen)).transpose()
        };
        let found: Vec<Option<seen::Job>> =
            stream::iter(keys).map(one).buffered(CONCURRENT_REQUESTS).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Listings leave out silently what a token may not read, so this asks of each namespace.
    pub async fn probe_token(&self) -> Result<Visibility, ClientError> {
        match self.client.get::<seen::Token>(&["acl", "token", "self"]).await {
            Ok(token) if token.sees_everything() => return Ok(Visibility::Full),
            Err(ClientError::Refused { status, .. }) if status == StatusCode::BAD_REQUEST => {
                return Ok(Visibility::Full);
            }
            Ok(_) | Err(ClientError::Refused { .. }) => {}
            Err(error) => return Err(error),
        }
        if Caller::of(&Nomad::new(self.client))
            .await
            .is_ok_and(|caller| caller.rights.require_reading().is_ok())
        {
            return Ok(Visibility::Full);
        }
        let namespaces: Vec<seen::Namespace> =
            self.permitted("the namespaces", self.client.get(&["namespaces"]).await)?.unwrap_or_default();
        let names: Vec<&str> = namespaces.iter().map(|namespace| &*namespace.name).collect();
        for (name, what) in names.iter().flat_map(|name| [(name, "allocations"), (name, "volumes")]) {
            let request = self.client.request(Method::GET, &[what]).query(&[
                ("namespace", *name),
                ("type", "csi"),
                ("per_page", "1"),
            ]);
            self.permitted(
                &format!("the {what} in namespace {name}"),
                self.client.send::<IgnoredAny>(request).await,
            )?;
        }
        let others = if names.is_empty() {
            "any namespace".into()
        } else {
            format!("any namespace besides {}", names.join(", "))
        };
        self.unseen.borrow_mut().insert(others);
        Ok(Visibility::Partial)
    }
}
