//! The choice of an engine.

use berth_model::{Engine, NoKvm};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::host::ThisHost;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineChoice {
    #[default]
    Auto,
    Kvm,
    Emulated,
}

impl EngineChoice {
    /// The engine to use, and why not KVM if `Auto` had to fall back.
    pub fn resolve(self) -> Result<(Engine, Option<NoKvm>)> {
        Ok(berth_client::resolve_engine(&ThisHost, self.into())?)
    }
}

impl From<EngineChoice> for berth_model::EngineChoice {
    fn from(choice: EngineChoice) -> Self {
        match choice {
            EngineChoice::Auto => Self::Auto,
            EngineChoice::Kvm => Self::Kvm,
            EngineChoice::Emulated => Self::Emulated,
        }
    }
}

impl From<berth_model::EngineChoice> for EngineChoice {
    fn from(choice: berth_model::EngineChoice) -> Self {
        match choice {
            berth_model::EngineChoice::Auto => Self::Auto,
            berth_model::EngineChoice::Kvm => Self::Kvm,
            berth_model::EngineChoice::Emulated => Self::Emulated,
        }
    }
}
