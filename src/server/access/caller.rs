//! The token behind a request, and whether its policies satisfy a permission.

use std::sync::Arc;

use unmoor_state::model::{ANONYMOUS, Area, Grants, Level, SecretHash, Token, TokenId, TokenKind};

use super::{Permission, denied, policy};
use crate::{api::Error, server::Api, text::clipped};

#[derive(Clone, Debug)]
enum Rights {
    /// The token is a management token, or access control is off.
    Unrestricted,
    Granted(Arc<Grants>),
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub token: Option<Arc<Token>>,
    rights: Rights,
}

impl Api {
    /// Finds the caller that a token's secret stands for.
    pub(in crate::server) fn authenticate(&self, secret: Option<&str>) -> Result<Caller, Error> {
        if !self.endpoint.is_acl_enabled() {
            return Ok(Caller { token: None, rights: Rights::Unrestricted });
        }
        let context = self.leader_state.context();
        let state = context.store.snapshot();
        let Some(secret) = secret else {
            let grants = policy::grants_of(&state, &[ANONYMOUS.into()]);
            return Ok(Caller { token: None, rights: Rights::Granted(grants.into()) });
        };
        let Some(token) = state.token_with(&SecretHash::of(secret)) else {
            return Err(denied("ACL token not found"));
        };
        if token.expires_at.is_some_and(|at| at <= context.clock.now()) {
            return Err(denied("ACL token expired"));
        }
        let rights = if token.kind == TokenKind::Management {
            Rights::Unrestricted
        } else {
            Rights::Granted(policy::grants_of(&state, &token.policies).into())
        };
        Ok(Caller { token: Some(token.clone()), rights })
    }
}

impl Caller {
    pub fn without_rights() -> Self {
        Self { token: None, rights: Rights::Granted(Arc::default()) }
    }

    pub fn accessor(&self) -> Option<TokenId> {
        self.token.as_ref().map(|token| token.accessor)
    }

    fn is_granted(&self, test: impl FnOnce(&Grants) -> bool) -> bool {
        match &self.rights {
            Rights::Unrestricted => true,
            Rights::Granted(grants) => test(grants),
        }
    }

    pub fn is_management(&self) -> bool {
        matches!(self.rights, Rights::Unrestricted)
    }

    pub fn has_level(&self, area: Area, level: Level) -> bool {
        self.is_granted(|grants| grants.reaches(area, level))
    }

    /// Whether the caller holds one of the capabilities in the namespace.
    pub fn has_capability(&self, namespace: &str, capabilities: &[&str]) -> bool {
        self.is_granted(|grants| grants.allows(namespace, capabilities))
    }

    pub fn has_any_capability(&self, namespace: &str) -> bool {
        self.has_capability(namespace, &policy::capabilities::all())
    }

    pub fn require_capability(&self, namespace: &str, capabilities: &[&str]) -> Result<(), Error> {
        if self.has_capability(namespace, capabilities) {
            return Ok(());
        }
        Err(requires(&format!(
            "the capability {} in namespace {:?}",
            capabilities[0],
            clipped(namespace, 128)
        )))
    }

    /// Refuses a caller who lacks the permission. `namespace` is the one that the query names.
    pub fn check(&self, permission: Permission, namespace: &str) -> Result<(), Error> {
        match permission {
            Permission::Public => Ok(()),
            Permission::AnyToken => self.require_token(),
            Permission::TokenOrAnonymous if self.is_granted(|grants| *grants != Grants::default()) => Ok(()),
            Permission::TokenOrAnonymous => self.require_token(),
            Permission::Management => self.require_management(),
            Permission::Area(area, level) => self.require_level(area, level),
            Permission::Operator(capability) => self.require_operator_capability(capability),
            Permission::InQueryNamespace(capabilities) if namespace == "*" => {
                self.require_somewhere(capabilities)
            }
            Permission::InQueryNamespace(capabilities) => self.require_capability(namespace, capabilities),
            Permission::InRecordNamespace(capabilities) => self.require_somewhere(capabilities),
            Permission::Both(first, second) => {
                self.check(*first, namespace)?;
                self.check(*second, namespace)
            }
            Permission::NodeJoin => self.require_node_token(),
            // No token stands in for a node's secret.
            Permission::NodeSecret => Err(requires("the node's own secret in X-Nomad-Token")),
        }
    }

    fn require_token(&self) -> Result<(), Error> {
        if self.token.is_some() || self.is_management() {
            return Ok(());
        }
        Err(requires("a token, in NOMAD_TOKEN"))
    }

    pub fn require_management(&self) -> Result<(), Error> {
        if self.is_management() {
            return Ok(());
        }
        Err(requires("a management token"))
    }

    pub fn require_level(&self, area: Area, level: Level) -> Result<(), Error> {
        if self.has_level(area, level) {
            return Ok(());
        }
        Err(requires(&format!("{area:?} {{ policy = \"{level:?}\" }}").to_lowercase()))
    }

    fn require_operator_capability(&self, capability: &str) -> Result<(), Error> {
        if self.has_level(Area::Operator, Level::Write) {
            return Ok(());
        }
        if self.is_granted(|grants| grants.may_operate(capability)) {
            return Ok(());
        }
        Err(requires(&format!("the operator capability {capability}")))
    }

    /// Requires one of the capabilities in at least one namespace.
    fn require_somewhere(&self, capabilities: &[&str]) -> Result<(), Error> {
        if self.is_granted(|grants| grants.allows_somewhere(capabilities)) {
            return Ok(());
        }
        Err(requires(&format!("the capability {}", capabilities[0])))
    }

    fn require_node_token(&self) -> Result<(), Error> {
        if self.token.as_ref().is_some_and(|token| token.kind == TokenKind::Node) {
            return Ok(());
        }
        if self.has_level(Area::Node, Level::Write) {
            return Ok(());
        }
        Err(requires("a node token, from `nomad acl token create -type=node`"))
    }

    /// The caller's name in an audit record. `claimed` is the name that the request gives.
    pub fn audit_name(&self, claimed: Option<&str>) -> String {
        match (&self.token, claimed) {
            (Some(token), _) => format!("token {} ({})", token.accessor, clipped(&token.name, 128)),
            (None, Some(name)) => format!("{} (unverified)", clipped(name, 128)),
            (None, None) => "anonymous".into(),
        }
    }
}

fn requires(what: &str) -> Error {
    denied(format!("this request requires {what}"))
}
