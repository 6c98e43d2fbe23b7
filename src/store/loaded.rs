//! A back end that has been read, before its writer exists.

use unmoor_actors::{Backend, BackendError};
use unmoor_state::model::{Index, Key, Record};

use crate::api::Error;

/// The index of the last commit, and every record.
pub type Contents = (Index, Vec<Record>);

/// Answers the writer's first `load` with what has been read already.
pub struct Loaded {
    backend: Box<dyn Backend>,
    index: Index,
    unread: Option<Vec<Record>>,
}

pub(super) fn contents_of(backend: &mut impl Backend) -> Result<Contents, Error> {
    backend.load().map_err(|error| Error::unavailable(error.0))
}

impl Loaded {
    pub(super) fn new(backend: impl Backend + 'static, (index, records): Contents) -> Self {
        Self { backend: Box::new(backend), index, unread: Some(records) }
    }

    pub fn read(mut backend: impl Backend + 'static) -> Result<Self, Error> {
        let contents = contents_of(&mut backend)?;
        Ok(Self::new(backend, contents))
    }

    /// The index that was stored when the back end was read.
    pub fn index(&self) -> Index {
        self.index
    }
}

impl Backend for Loaded {
    fn load(&mut self) -> Result<Contents, BackendError> {
        match self.unread.take() {
            Some(records) => Ok((self.index, records)),
            None => self.backend.load(),
        }
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        self.backend.commit(index, writes)
    }
}
