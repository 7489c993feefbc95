//! The state of a sandbox.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Starting,
    Running,
    Unresponsive,
    Paused,
    Stopping,
    #[default]
    Stopped,
    Crashed,
}

impl State {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Stopped | Self::Crashed)
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl From<berth_model::State> for State {
    fn from(state: berth_model::State) -> Self {
        match state {
            berth_model::State::Starting => Self::Starting,
            berth_model::State::Running => Self::Running,
            berth_model::State::Unresponsive => Self::Unresponsive,
            berth_model::State::Paused => Self::Paused,
            berth_model::State::Stopping => Self::Stopping,
            berth_model::State::Stopped => Self::Stopped,
            berth_model::State::Crashed => Self::Crashed,
        }
    }
}

impl From<State> for berth_model::State {
    fn from(state: State) -> Self {
        match state {
            State::Starting => Self::Starting,
            State::Running => Self::Running,
            State::Unresponsive => Self::Unresponsive,
            State::Paused => Self::Paused,
            State::Stopping => Self::Stopping,
            State::Stopped => Self::Stopped,
            State::Crashed => Self::Crashed,
        }
    }
}
