//! The command line. Standard output carries only results; notices and progress go to standard error.

mod args;
mod attach;
mod doctor;
mod images;
mod listing;
mod options;
mod run;
mod smoke;
mod terminal;
mod transfer;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use berth::{Berth, Error, Name, Position, Refusal, Settings, View, text};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use self::args::{Cli, Command, SnapshotsAction};

/// The status when berth itself has failed.
const FAILED: u8 = 125;

pub fn main(arguments: Vec<OsString>) -> ExitCode {
    if let Some(why) = crate::gateway::refuse_newer(&arguments) {
        notice(why);
        return ExitCode::from(FAILED);
    }
    let command = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli.command,
        Err(help) if !help.use_stderr() || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = help.print();
            return ExitCode::from(if help.use_stderr() { FAILED } else { 0 });
        }
        Err(error) => {
            let text = error.to_string();
            let cause = text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            let cause = cause.flat_map(str::split_whitespace).skip(1).collect::<Vec<_>>().join(" ");
            notice(format_args!("{cause}; see `berth --help`"));
            return ExitCode::from(FAILED);
        }
    };
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let berth = Berth::new(Settings { program: std::env::current_exe()?, ..Settings::load()? });
        let status = runtime.block_on(dispatch(&berth, command));
        runtime.shutdown_background();
        status
    };
    ExitCode::from(run().unwrap_or_else(|error| report(&error)))
}

pub fn notice(message: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "berth: {}", text::plain(&message.to_string()));
}

/// Prints a result. Unlike `println!`, it does not panic if nobody reads it.
pub fn say(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}

fn report(error: &anyhow::Error) -> u8 {
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return 128 + libc::SIGPIPE as u8;
    }
    // berth's own errors include their causes.
    match error.downcast_ref::<Error>().is_some() || error.downcast_ref::<berth::image::Error>().is_some() {
        true => notice(error),
        false => notice(format_args!("{error:#}")),
    }
    match error.downcast_ref() {
        Some(Error::Refused(Refusal::NotExecutable(_))) => 126,
        Some(Error::Refused(Refusal::NotFound(_))) => 127,
        _ => FAILED,
    }
}

/// Goes on after a failure, and prints the name of each that worked.
async fn each(names: &[Name], act: impl AsyncFn(&Name) -> berth::Result) -> Result<u8> {
    let mut status = 0;
    for name in names {
        match act(name).await {
            Ok(()) => say(name)?,
            Err(error) => status = report(&error.into()),
        }
    }
    Ok(status)
}

async fn dispatch(berth: &Berth, command: Command) -> Result<u8> {
    match command {
        Command::Run(arguments) => return run::run(berth, arguments).await,
        Command::Create(arguments) => run::create(berth, arguments).await?,
        Command::Exec(arguments) => return run::exec(berth, arguments).await,
        Command::Attach { interactive, from, process } => {
            let view = View::Follow { from: from.unwrap_or(Position::Natural), input: interactive };
            return attach::to(berth, &process, view, true).await;
        }
        Command::Logs { console: true, process, .. } => {
            berth.open(&process.sandbox)?.console().await?.lines().map(text::plain).try_for_each(say)?;
        }
        Command::Logs { follow, process, .. } => {
            let view = if follow { View::Follow { from: Position::Oldest, input: false } } else { View::Kept };
            attach::to(berth, &process, view, false).await?;
        }
        Command::Wait { process } => return attach::to(berth, &process, View::Exit, false).await,
        Command::Kill { signal, process } => berth.open(&process.sandbox)?.signal(&process.id, signal).await?,
        Command::Ps { all, format } => listing::sandboxes(berth, all, format.json).await?,
        Command::Procs { format, sandbox } => listing::processes(&berth.open(&sandbox)?, format.json).await?,
        Command::Channels { all, format, sandbox } => {
            listing::channels(&berth.open(&sandbox)?, all, format.json).await?
        }
        Command::Inspect { format, sandbox } => listing::object(&berth.open(&sandbox)?.info().await?, format.json)?,
        Command::Events { follow, format, sandbox } => {
            listing::events(&berth.open(&sandbox)?, follow, format.json).await?
        }
        Command::Stats { format, sandbox } => listing::object(&berth.open(&sandbox)?.stats().await?, format.json)?,
        Command::Stop { time, sandboxes } => {
            return each(&sandboxes, async |name| berth.stop(name, Duration::from_secs(time.into())).await).await;
        }
        Command::Start { sandboxes } => return each(&sandboxes, async |name| berth.start(name).await.map(drop)).await,
        Command::Rm { force, sandboxes } => {
            let remove = async |name: &Name| match berth.remove(name, force).await {
                Err(Error::NoSuchSandbox(_)) if force => Ok(()),
                result => result,
            };
            return each(&sandboxes, remove).await;
        }
        Command::Pause { sandboxes } => return each(&sandboxes, async |name| berth.open(name)?.pause().await).await,
        Command::Resume { sandboxes } => return each(&sandboxes, async |name| berth.open(name)?.resume().await).await,
        Command::Ssh { user, tty, sandbox, command } => transfer::ssh(berth, &sandbox, user, tty, &command).await?,
        Command::SshConfig { install } => transfer::ssh_config(berth, install)?,
        Command::SshProxy { home, host } => {
            transfer::ssh_proxy(&Berth::new(Settings { home, ..berth.settings().clone() }), &host).await?
        }
        Command::Cp { source, destination } => transfer::copy(berth, &source, &destination).await?,
        Command::Forward { sandbox, port } => {
            let forward = berth.open(&sandbox)?.forward(port).await?;
            say(forward.address)?;
            bail!("stopped forwarding to {sandbox} ({}); start it, and forward again", forward.closed().await);
        }
        Command::Pull { image } => {
            say(text::plain(&berth.images().pull(&image, &images::Bars::default())?.record.name))?
        }
        Command::Load { file } => {
            berth
                .images()
                .load(&file, &images::Bars::default())?
                .iter()
                .try_for_each(|image| say(&image.record.name))?;
        }
        Command::Images { format } => listing::images(berth, format.json)?,
        Command::Rmi { images } => {
            for image in images {
                berth.images().remove(&image)?.iter().try_for_each(|name| say(text::plain(name)))?;
            }
        }
        Command::Prune { all } => berth.prune(all).await?.iter().try_for_each(|name| say(text::plain(name)))?,
        Command::Snapshot { sandbox, name } => {
            berth.snapshot(&berth.open(&sandbox)?, &name).await?;
            say(name)?;
        }
        Command::Restore { name, sandbox } => say(berth.restore(&name, &sandbox).await?.name())?,
        Command::Fork { sandbox, new } => {
            berth.fork(&berth.open(&sandbox)?, &new).await?.iter().try_for_each(|fork| say(fork.name()))?
        }
        Command::Snapshots { action: None, format } => listing::snapshots(berth, format.json)?,
        Command::Snapshots { action: Some(SnapshotsAction::Rm { names }), .. } => {
            return each(&names, async |name| berth.remove_snapshot(name)).await;
        }
        Command::Serve(arguments) => crate::gateway::serve(berth, *arguments).await?,
        Command::Doctor => return doctor::run(berth),
        Command::Smoke(arguments) => return smoke::run(berth, arguments).await,
        Command::Setup { source, force } => images::build_kernel(berth, source.as_deref(), force)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "berth", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        Command::Manual { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
    }
    Ok(0)
}
