//! How the released types are read from text. Each fails with the library's own [`Error`].

use std::str::FromStr;

use super::engine::EngineChoice;
use super::name::Name;
use super::network::{Network, Port, Rule};
use super::options::Volume;
use crate::error::{Error, Result};

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self).map_err(Error::invalid)
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(text.parse()?))
    }
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(text.parse::<berth_model::Network>()?.into())
    }
}

impl FromStr for Port {
    type Err = Error;

    /// `[[ADDRESS:]HOST_PORT:]GUEST_PORT`.
    fn from_str(text: &str) -> Result<Self> {
        match text.parse::<berth_model::Port>().map_err(Error::invalid)? {
            port if port.transport.is_tcp() => Ok(port.into()),
            _ => Err(Error::invalid("a `Port` has no /udp; leave that out, and give it to `publish_udp`")),
        }
    }
}

impl FromStr for Volume {
    type Err = Error;

    /// `HOST:GUEST[:ro]`.
    fn from_str(text: &str) -> Result<Self> {
        Ok(berth_client::user_input::volume(text)?.into())
    }
}

impl FromStr for EngineChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<berth_model::EngineChoice>().map(Self::from).map_err(Error::invalid)
    }
}
