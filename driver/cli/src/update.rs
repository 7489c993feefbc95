//! `update`.

use anyhow::{Result, bail};
use berth_client::{Changes, Client, Name, Port};
use clap::{Arg, Args};

use crate::output::each;
use crate::shape::Changeable;

#[derive(Debug, Args)]
#[command(mut_args = without_default)]
pub struct UpdateArgs {
    #[command(flatten)]
    changeable: Changeable,
    /// Stop publishing this port of the guest
    #[arg(long, value_name = "GUEST_PORT[/udp]")]
    publish_rm: Vec<Port>,
    /// Take a secret away
    #[arg(long, value_name = "NAME")]
    secret_rm: Vec<String>,
    /// Take a label away
    #[arg(long, value_name = "KEY")]
    label_rm: Vec<String>,
    #[arg(required = true)]
    sandboxes: Vec<Name>,
}

/// The defaults are those of a new sandbox. What an update does not name stays as it is.
fn without_default(option: Arg) -> Arg {
    let help = option.get_help().map(ToString::to_string).unwrap_or_default();
    match help.split_once(" [default:") {
        Some((meaning, _)) => option.help(meaning.to_owned()),
        None => option,
    }
}

/// Returns the exit status.
pub async fn run(
    client: &Client,
    UpdateArgs { changeable, publish_rm, secret_rm, label_rm, sandboxes }: UpdateArgs,
) -> Result<u8> {
    let mut changes = Changes { remove_secrets: secret_rm, unlabel: label_rm, ..changeable.changes(&[])? };
    for port in publish_rm {
        changes.unpublish(port.in_guest());
    }
    if changes == Changes::default() {
        bail!("there is nothing to change; `berth update --help` lists the options");
    }
    each(&sandboxes, async |name| client.update(name, changes.clone()).await).await
}
