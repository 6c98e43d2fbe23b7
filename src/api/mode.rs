//! Who owns placement. A store is made in one mode, and stays in it.

use unmoor_state::model::{Record, State};

use super::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Standalone,
    Attached,
}

impl Mode {
    /// `None` for a store that nothing has been written to.
    fn of(state: &State) -> Option<Self> {
        if state.is_attached() {
            return Some(Self::Attached);
        }
        // Every state has the default namespace.
        let is_used = state.records().any(|record| !matches!(record, Record::Namespace(_)));
        (is_used || state.namespaces().count() > 1).then_some(Self::Standalone)
    }

    /// Refuses a store of the other mode.
    pub fn check_stored(self, state: &State) -> Result<(), Error> {
        let message = match (Self::of(state), self) {
            (Some(Self::Attached), Self::Standalone) => {
                "this store was made in attached mode, and cannot be opened in standalone mode; \
                 attach the engine to its host, or use another store"
            }
            (Some(Self::Standalone), Self::Attached) => {
                "this store was made in standalone mode, and cannot be opened in attached mode; \
                 give the attached engine a store of its own"
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Conflict, message))
    }
}
