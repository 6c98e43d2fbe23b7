//! Turns the core's codes and data into sentences and next steps for whoever is asking.

pub(crate) mod refusal;

/// Who reads a message, which decides what the message may tell them to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Audience {
    /// Uses the HTTP API or the command line, and can run `nomad` and `unmoor`.
    Operator,
    /// Calls the library, and has no command line.
    Embedder,
}

impl Audience {
    pub(crate) fn pick<T>(self, for_operator: T, for_embedder: T) -> T {
        match self {
            Self::Operator => for_operator,
            Self::Embedder => for_embedder,
        }
    }
}
