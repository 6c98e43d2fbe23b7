//! Checks a request against its route's permission, and then tells the handler which records it may use.

use std::ops::RangeInclusive;

use axum::http::HeaderMap;
use unmoor_state::model::{Area, Level};
use unmoor_state::{
    explain::Waiter,
    model::{NodeId, ids_starting_with},
};
use uuid::Uuid;

use super::{Caller, Permission, READ_JOB, READ_VOLUME, secret_in};
use crate::{
    api::{Error, lookup},
    server::Api,
};

/// A caller who has passed the check of a route's permission.
#[derive(Clone)]
pub struct Authorization {
    pub caller: Caller,
    pub permission: Permission,
    /// The node that sent the request, on a route of the node protocol.
    pub node: Option<NodeId>,
}

impl Api {
    /// `path_id` is the first parameter of the path. `namespace` is the one that the query names.
    pub(in crate::server) fn authorize(
        &self,
        permission: Permission,
        headers: &HeaderMap,
        path_id: &str,
        namespace: &str,
    ) -> Result<Authorization, Error> {
        if permission.is_for_nodes() {
            let node = self.authenticate_node(path_id, headers, permission)?;
            return Ok(Authorization { caller: Caller::without_rights(), permission, node: Some(node) });
        }
        let caller = match self.authenticate(secret_in(headers)) {
            Ok(caller) => caller,
            Err(_) if permission == Permission::Public => Caller::without_rights(),
            Err(error) => return Err(error),
        };
        caller.check(permission, namespace)?;
        Ok(Authorization { caller, permission, node: None })
    }
}

impl Authorization {
    /// Whether the caller has this route's capability in the namespace.
    pub fn allows(&self, namespace: &str) -> bool {
        self.caller.has_capability(namespace, self.permission.namespace_capabilities())
    }

    pub fn require(&self, namespace: &str) -> Result<(), Error> {
        self.caller.require_capability(namespace, self.permission.namespace_capabilities())
    }

    pub fn can_see(&self, waiter: &Waiter) -> bool {
        if matches!(waiter, Waiter::Node(_)) {
            return self.caller.has_level(Area::Node, Level::Read);
        }
        let capabilities = if waiter.is_about_a_volume() { READ_VOLUME } else { READ_JOB };
        self.caller.has_capability(waiter.namespace(), capabilities)
    }

    /// The one record whose ID is or starts with `typed`. A prefix matches only what the caller may use.
    pub fn find<'s, Id: From<Uuid>, T: 's, Found: Iterator<Item = &'s T>>(
        &self,
        kind: &str,
        typed: &str,
        records_in: impl Fn(RangeInclusive<Id>) -> Found,
        namespace_of: impl Fn(&T) -> &str,
        label: impl Fn(&T) -> String,
    ) -> Result<&'s T, Error> {
        let is_full_id = typed.parse::<Uuid>().is_ok();
        let matches = ids_starting_with(typed).into_iter().flat_map(records_in);
        let candidates = matches.filter(|record| is_full_id || self.allows(namespace_of(record)));
        let found = lookup::only(kind, typed, candidates, |record| label(record))?;
        self.require(namespace_of(found))?;
        Ok(found)
    }
}
