//! The simulator's two modes, and which one a scenario file is for.

use serde::{Deserialize, Serialize};

use crate::{api::Error, config::TomlFile};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// unmoor schedules the work
    #[default]
    Standalone,
    /// A simulated host schedules the work
    Attached,
}

impl Mode {
    pub const ALL: [Self; 2] = [Self::Standalone, Self::Attached];

    pub fn of(file: &TomlFile) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct ModeKey {
            #[serde(default)]
            mode: Mode,
        }
        Ok(file.parse::<ModeKey>()?.mode)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Standalone => "standalone",
            Self::Attached => "attached",
        }
    }
}
