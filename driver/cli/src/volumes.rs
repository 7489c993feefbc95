//! `volume`.

use anyhow::Result;
use berth_client::{Client, Code, Name, VolumeInfo, text};
use clap::Subcommand;
use indicatif::HumanBytes;
use serde_json::Value;

use crate::example::example;
use crate::listing::{ObjectStyle, Style};
use crate::output::{each, say};

#[derive(Debug, Subcommand)]
pub enum VolumeCommand {
    /// Make a volume, unless it is there
    #[command(after_help = example!("volume create --size 20G cache"))]
    Create {
        /// The most that it holds. It takes only what is written [default: 10G]
        #[arg(long, value_name = "SIZE", value_parser = text::size)]
        size: Option<u64>,
        name: Name,
    },
    /// List volumes
    #[command(visible_alias = "list", after_help = example!("volume ls"))]
    Ls {
        #[command(flatten)]
        style: Style,
    },
    /// Describe a volume
    #[command(after_help = example!("volume inspect cache"))]
    Inspect {
        #[command(flatten)]
        style: ObjectStyle,
        name: Name,
    },
    /// Remove volumes that no sandbox has among its mounts
    #[command(visible_alias = "remove", after_help = example!("volume rm cache"))]
    Rm {
        /// Ignore missing ones
        #[arg(short, long)]
        force: bool,
        #[arg(required = true)]
        names: Vec<Name>,
    },
    /// Remove every volume that no sandbox has among its mounts
    #[command(after_help = example!("volume prune"))]
    Prune {
        /// For Docker's scripts: berth never asks
        #[arg(short, long, hide = true)]
        force: bool,
        /// For Docker's scripts: every volume has a name
        #[arg(short, long, hide = true)]
        all: bool,
    },
}

/// Returns the exit status.
pub async fn run(client: &Client, command: VolumeCommand) -> Result<u8> {
    match command {
        VolumeCommand::Create { size, name } => {
            client.create_volume(&name, size).await?;
            say(name)?;
        }
        VolumeCommand::Ls { style } => {
            style.print(&client.volumes()?, ["NAME", "SIZE", "ON HOST", "USED BY"], row, |_| Value::Null)?
        }
        VolumeCommand::Inspect { style, name } => style.print(&client.volume(&name)?, &Value::Null)?,
        VolumeCommand::Rm { force, names } => {
            let remove = async |name: &Name| match client.remove_volume(name) {
                Err(error) if force && error.code() == Code::NoSuchVolume => Ok(()),
                removed => removed,
            };
            return each(&names, remove).await;
        }
        VolumeCommand::Prune { .. } => client.prune_volumes()?.iter().try_for_each(say)?,
    }
    Ok(0)
}

fn row(volume: &VolumeInfo) -> [String; 4] {
    let size = |bytes| HumanBytes(bytes).to_string();
    [volume.name.clone(), size(volume.size_bytes), size(volume.host_bytes), volume.used_by.join(",")]
}
