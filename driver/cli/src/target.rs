//! How a process is named on the command line.

use std::str::FromStr;

use berth_client::{Name, ProcessId};

/// `S/ID`, or `S` for the main process.
#[derive(Debug, Clone)]
pub struct Target {
    pub sandbox: Name,
    pub id: ProcessId,
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (sandbox, id) = text.split_once('/').unwrap_or((text, "main"));
        Ok(Self { sandbox: sandbox.parse()?, id: id.parse()? })
    }
}
