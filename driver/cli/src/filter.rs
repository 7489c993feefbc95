//! `--filter`, which picks sandboxes as Docker's does.

use std::mem::discriminant;
use std::str::FromStr;

use anyhow::{Result, bail};
use berth_client::image::Source;
use berth_client::{Client, Code, Name, SandboxInfo, State};
use clap::Args;

use crate::output::{notice, report};

const STATES: &str = "starting, running, unresponsive, paused, stopping, stopped, crashed, suspended or exited";

#[derive(Debug, Clone)]
pub enum Filter {
    Label {
        key: String,
        value: Option<String>,
    },
    /// A part of it, or with `^` and `$` its start and its end.
    Name(String),
    Status(Status),
    Ancestor(String),
    Volume(String),
}

#[derive(Debug, Clone, Copy)]
pub enum Status {
    Is(State),
    Suspended,
    /// Docker's word for stopped or crashed.
    Exited,
}

impl FromStr for Filter {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((key, value)) = text.split_once('=').filter(|(_, value)| !value.is_empty()) else {
            bail!("write a filter as KEY=VALUE, such as label=job=42");
        };
        Ok(match key.to_ascii_lowercase().as_str() {
            "label" => match value.split_once('=') {
                Some((key, value)) => Self::Label { key: key.into(), value: Some(value.into()) },
                None => Self::Label { key: value.into(), value: None },
            },
            "name" | "id" => {
                if value.contains(['*', '+', '?', '|', '[', '(', '{', '\\']) {
                    bail!("a name is matched by a part of it, with an optional ^ and $; berth has no other patterns");
                }
                Self::Name(value.into())
            }
            "status" | "state" => Self::Status(match value.to_ascii_lowercase().as_str() {
                "suspended" => Status::Suspended,
                "exited" => Status::Exited,
                state => Status::Is(serde_json::from_value(state.into()).or_else(|_| bail!("choose {STATES}"))?),
            }),
            "ancestor" | "image" => Self::Ancestor(value.parse::<Source>()?.to_string()),
            "volume" => Self::Volume(value.into()),
            _ => bail!("berth has no filter {key:?}; choose label, name, status, ancestor or volume"),
        })
    }
}

impl Filter {
    fn matches(&self, info: &SandboxInfo) -> bool {
        match self {
            Self::Label { key, value: None } => info.labels.contains_key(key),
            Self::Label { key, value } => info.labels.get(key) == value.as_ref(),
            // No name has either sign in it. Docker's names begin with a slash.
            Self::Name(part) => format!("^{}$", info.name).contains(&part.replace("^/", "^")),
            Self::Status(Status::Is(state)) => info.state == *state,
            Self::Status(Status::Suspended) => info.suspended,
            Self::Status(Status::Exited) => info.state.has_ended(),
            Self::Ancestor(image) => info.image == *image,
            Self::Volume(name) => info.named_volumes.iter().any(|volume| volume.name.to_string() == *name),
        }
    }
}

/// A sandbox must have every label, and match one filter of each other kind.
fn all_match(filters: &[Filter], info: &SandboxInfo) -> bool {
    filters.iter().all(|filter| match filter {
        Filter::Label { .. } => filter.matches(info),
        _ => filters.iter().any(|other| discriminant(other) == discriminant(filter) && other.matches(info)),
    })
}

/// The sandboxes that match, and the exit status. Those that have ended count with `all`, or if a status is asked for.
pub async fn find(client: &Client, filters: &[Filter], all: bool) -> Result<(Vec<SandboxInfo>, u8)> {
    let all = all || filters.iter().any(|filter| matches!(filter, Filter::Status(_)));
    let mut found = Vec::new();
    let mut status = 0;
    for info in client.list().await? {
        match info {
            Ok(info) if (all || !info.state.has_ended()) && all_match(filters, &info) => found.push(info),
            Ok(_) => {}
            // That is the truth about this sandbox, where any other error leaves the listing short.
            Err(unreadable) if matches!(unreadable.code(), Code::Damaged | Code::NewerFormat) => notice(unreadable),
            Err(error) => status = report(&error.into()),
        }
    }
    Ok((found, status))
}

/// Sandboxes by name, or by filter.
#[derive(Debug, Args)]
pub struct Selection {
    /// Each that matches: label=K[=V], name=PART, status=STATE, ancestor=IMAGE or volume=NAME
    #[arg(long, value_name = "K=V", conflicts_with = "sandboxes")]
    filter: Vec<Filter>,
    #[arg(required_unless_present = "filter")]
    sandboxes: Vec<Name>,
}

impl Selection {
    /// Also returns the exit status so far.
    pub async fn names(self, client: &Client, with_ended: bool) -> Result<(Vec<Name>, u8)> {
        if self.filter.is_empty() {
            return Ok((self.sandboxes, 0));
        }
        let (found, status) = find(client, &self.filter, with_ended).await?;
        Ok((found.into_iter().map(|info| info.name).collect(), status))
    }
}
