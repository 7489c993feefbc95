//! What each command does, as a call to the client or to a module of its own.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail};
use berth_client::{Client, Error, Name, Port, Position, Sandbox, Settings, View};

use crate::args::{Command, SnapshotsAction};
use crate::images::Bars;
use crate::interrupt::interruptible;
use crate::output::{each, say, say_plain};
use crate::{
    attach, doctor, filter, images, listing, logs, overview, report, run, smoke, ssh, transfer, update, volumes,
};

/// Returns the exit status. `tree` has every command.
pub async fn run(client: &Client, command: Command, mut tree: clap::Command) -> Result<u8> {
    match command {
        Command::Run(arguments) => return run::run(client, arguments).await,
        Command::Create(arguments) => run::create(client, arguments).await?,
        Command::Exec(arguments) => return run::exec(client, run::Waking, arguments).await,
        Command::Attach { interactive, from, process } => {
            let view = View::Follow { from: from.unwrap_or(Position::Natural), input: interactive };
            return attach::control(client, &process, view, interactive).await;
        }
        Command::Logs(arguments) => logs::run(client, arguments).await?,
        Command::Wait { timeout, process } => return attach::wait(client, &process, timeout).await,
        Command::Kill { signal, tree: false, process } => {
            client.open(&process.sandbox)?.signal(&process.id, signal).await?
        }
        Command::Kill { signal, process, .. } => {
            client.open(&process.sandbox)?.signal_tree(&process.id, signal).await?
        }

        Command::Ps { all, filter, style } => {
            let (found, status) = filter::find(client, &filter, all).await?;
            return listing::sandboxes(&found, &style).map(|()| status);
        }
        Command::Top { format, sandbox } => listing::tasks(&client.open(&sandbox)?, format.json).await?,
        Command::Port { sandbox, guest_port } => listing::ports(&client.info(&sandbox).await?, guest_port)?,
        Command::Procs { format, sandbox } => listing::processes(&client.open(&sandbox)?, format.json).await?,
        Command::Channels { all, format, sandbox } => {
            listing::channels(&client.open(&sandbox)?, all, format.json).await?
        }
        Command::Inspect { style, sandbox } => listing::inspect(client, &sandbox, &style).await?,
        Command::Events { follow, format, sandbox } => {
            listing::events(&client.open(&sandbox)?, follow, format.json).await?
        }
        Command::Stats { format, sandbox } => listing::object(&client.open(&sandbox)?.stats().await?, format.json)?,
        Command::Stop { time, selection } => {
            let (names, status) = selection.names(client, false).await?;
            return Ok(status.max(each(&names, async |name| client.stop(name, seconds(time)).await).await?));
        }
        Command::Restart { time, sandboxes } => {
            return each(&sandboxes, async |name| client.restart(name, seconds(time)).await.map(drop)).await;
        }
        Command::Suspend { sandboxes } => {
            return each(&sandboxes, async |name| client.open(name)?.suspend().await).await;
        }
        Command::Update(arguments) => return update::run(client, *arguments).await,
        Command::Rename { sandbox, new_name } => client.rename(&sandbox, &new_name).await?,
        Command::Start { sandboxes } => return each(&sandboxes, async |name| client.start(name).await.map(drop)).await,
        Command::Rm { force, selection } => {
            let (names, status) = selection.names(client, true).await?;
            return Ok(status.max(each(&names, async |name| remove(client, name, force).await).await?));
        }
        Command::Pause { sandboxes } => return each(&sandboxes, async |name| client.open(name)?.pause().await).await,
        Command::Resume { sandboxes } => return each(&sandboxes, async |name| client.resume_or_wake(name).await).await,
        Command::Ssh(arguments) => return ssh::log_in(client, arguments).await,
        Command::SshConfig { install } => ssh::config(client, install)?,
        Command::SshProxy { home, host } => {
            ssh::proxy(&client.with_settings(Settings { home, ..client.settings().clone() }), &host).await?;
        }
        Command::Cp(arguments) => interruptible(transfer::copy(client, arguments)).await??,
        Command::Diff { format, sandbox } => listing::changes(&client.diff(&sandbox).await?, format.json)?,
        Command::Commit { change, sandbox, image } => images::commit(client, &sandbox, &image, &change).await?,
        Command::Volume(command) => return volumes::run(client, command).await,
        Command::Forward { sandbox, port } => forward(client, &sandbox, port).await?,
        Command::Pull { image } => say_plain([client.images().pull(&image, &Bars::default())?.record.name])?,
        Command::Load { file, input } => images::load(client, file.or(input))?,
        Command::Save { output, images } => images::save(client, &images, output)?,
        Command::Push { image } => say(client.images().push(&image, &Bars::default())?)?,
        Command::Tag { image, new_name } => drop(client.images().tag(&image, &new_name)?),
        Command::Images { style } => listing::images(client, &style)?,
        Command::Rmi { images } => {
            for image in images {
                say_plain(client.images().remove(&image)?)?;
            }
        }
        Command::Df { verbose, format } => overview::df(client, verbose, format.json)?,
        Command::Prune { all, .. } => say_plain(client.prune(all).await?)?,
        Command::Snapshot { disk_only, sandbox, name } => {
            interruptible(snapshot(client, &sandbox, &name, disk_only)).await??;
            say(name)?;
        }
        Command::Restore { name, sandbox } => say(interruptible(client.restore(&name, &sandbox)).await??.name())?,
        Command::Fork { disk_only, sandbox, new } => {
            for fork in interruptible(fork(client, &sandbox, &new, disk_only)).await?? {
                say(fork.name())?;
            }
        }
        Command::Snapshots { action: None, format } => listing::snapshots(client, format.json)?,
        Command::Snapshots { action: Some(SnapshotsAction::Rm { names }), .. } => {
            return each(&names, async |name| client.remove_snapshot(name)).await;
        }
        Command::Info { style } => return overview::info(client, &style).await,
        Command::Version { style } => overview::version(&style)?,
        Command::Doctor { report: None } => return doctor::run(client),
        Command::Doctor { report: Some(path) } => return report::write(client, &path),
        Command::Smoke(arguments) => return smoke::run(client, arguments).await,
        Command::Setup { source, force } => images::build_kernel(client, source.as_deref(), force)?,
        Command::Completions { shell } => {
            // The generator panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut tree, "berth", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        Command::Manual { folder } => clap_mangen::generate_to(tree, folder)?,
    }
    Ok(0)
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

async fn snapshot(client: &Client, sandbox: &Name, name: &Name, disk_only: bool) -> berth_client::Result {
    if disk_only {
        client.snapshot_disk(sandbox, name).await
    } else {
        client.snapshot(&client.open(sandbox)?, name).await
    }
}

async fn fork(client: &Client, sandbox: &Name, names: &[Name], disk_only: bool) -> berth_client::Result<Vec<Sandbox>> {
    if disk_only { client.fork_disk(sandbox, names).await } else { client.fork(&client.open(sandbox)?, names).await }
}

async fn remove(client: &Client, name: &Name, force: bool) -> berth_client::Result {
    match client.remove(name, force).await {
        Err(Error::NoSuchSandbox(_)) if force => Ok(()),
        result => result,
    }
}

async fn forward(client: &Client, sandbox: &Name, port: Port) -> Result<()> {
    let (_, forward) = client.awake(sandbox, async |sandbox| sandbox.forward(port).await).await?;
    say(forward.address)?;
    bail!("stopped forwarding to {sandbox} ({}); start it, and forward again", forward.closed().await)
}
