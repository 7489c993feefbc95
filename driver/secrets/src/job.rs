//! What the keeper and its helper say to each other. They are always of one build.

use std::io;

use berth_model::Secret;
use berth_protocol::Frame;
use berth_runtime::link::{FrameReader, FrameWriter, LinkError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// In place of a keeper's `Boot`, it makes the program the helper. Standard input is then the socket for jobs.
pub const ARGUMENT: &str = "secrets";

/// Each comes with a link of its own, and ends when the keeper closes that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Job {
    /// The keeper sends a [`Config`], and hears whether that is in force.
    Configure,
    /// The keeper sends a connection's first pieces, and hears a [`Greeting`](crate::Greeting) for each.
    Inspect,
    /// The guest's socket and the server's come along. The keeper sends a [`Target`], and hears each [`Report`] as an
    /// `Ok`. An `Err` is why the connection has failed.
    Serve,
}

#[derive(Serialize, Deserialize)]
pub struct Config {
    pub secrets: Vec<Secret>,
    /// Who may vouch for their hosts beside the system's authorities, in PEM.
    pub trusted: String,
    pub authority_key: Vec<u8>,
}

/// A name that the keeper has resolved to the address which it has dialled, and the port.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Target {
    pub name: String,
    pub port: u16,
}

/// What has become of a secret in one request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub secret: String,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Used,
    /// With the reason.
    Withheld(String),
}

pub async fn send(writer: &mut FrameWriter, message: &impl Serialize) -> io::Result<()> {
    writer.send(Frame::Open(serde_json::to_vec(message)?.into())).await.map_err(io::Error::other)
}

/// `None` if the other side has closed the link.
pub async fn receive<T: DeserializeOwned>(reader: &mut FrameReader) -> io::Result<Option<T>> {
    match reader.next().await {
        // The library's own message may quote a value.
        Ok(Frame::Open(json)) => serde_json::from_slice(&json).map(Some).map_err(|_| io::ErrorKind::InvalidData.into()),
        Ok(_) => Err(io::ErrorKind::InvalidData.into()),
        Err(LinkError::Ended) => Ok(None),
        Err(error) => Err(io::Error::other(error)),
    }
}
