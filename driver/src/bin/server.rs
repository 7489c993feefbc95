//! The `berth-server` program, to which `berth` hands the commands that are servers.

use std::process::ExitCode;

use anyhow::Result;
use berth::program;
use berth_cli::{FAILED, Invocation, notice, say, with_client};
use berth_client::Client;
use berth_openshell::{ServeArgs, server};
use clap::FromArgMatches;

fn main() -> ExitCode {
    match program::parse(&std::env::args_os().collect::<Vec<_>>()) {
        Invocation::Server(name, arguments) if name == berth_openshell::COMMAND => {
            with_client(program::host(), async |client| serve(&client, ServeArgs::from_arg_matches(&arguments)?).await)
        }
        Invocation::Server(..) | Invocation::Own(_) => {
            notice("berth-server has only the servers; run this command with `berth`");
            ExitCode::from(FAILED)
        }
        Invocation::Exit(status) => status,
    }
}

async fn serve(client: &Client, arguments: ServeArgs) -> Result<u8> {
    if let Some(folder) = arguments.install {
        let link = server::install(&client.settings().program, folder, arguments.force)?;
        let folder = link.parent().unwrap_or(&link);
        notice(format_args!(
            "set driver_dir = {folder:?} under [openshell.drivers.vm] if the gateway has a driver of its own"
        ));
        say(link.display())?;
    } else {
        server::serve(client, arguments).await?;
    }
    Ok(0)
}
