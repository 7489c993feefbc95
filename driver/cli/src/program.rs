//! From the program's arguments to its exit status.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use berth_client::{Client, Host, Settings};
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, CommandFactory, FromArgMatches};

use crate::args::{Cli, Command};
use crate::interrupt::Interrupted;
use crate::output::{FAILED, notice, report, show_warnings};
use crate::{commands, hints, terminal};

/// What an interrupted command's threads get to remove their unfinished files.
const TIDY_TIMEOUT: Duration = Duration::from_secs(2);

/// What the arguments ask for.
pub enum Invocation {
    Own(Box<OwnCommand>),
    /// One of the servers' commands, with its name and its arguments.
    Server(String, ArgMatches),
    /// Help has been shown, or the arguments have been refused.
    Exit(ExitCode),
}

pub struct OwnCommand {
    command: Command,
    /// Every command, for the manual and the completions.
    tree: clap::Command,
}

impl OwnCommand {
    pub fn run(self, host: Arc<dyn Host>) -> ExitCode {
        let client = || Ok(Client::new(Settings { program: std::env::current_exe()?, ..Settings::load()? }, host));
        run_command(client, async |client| commands::run(client, self.command, self.tree).await)
    }
}

pub(crate) fn run_command(
    client: impl FnOnce() -> Result<Client>,
    work: impl AsyncFnOnce(&Client) -> Result<u8>,
) -> ExitCode {
    // A panic's own status, 101, would pass for that of the sandbox's command.
    std::panic::set_hook(Box::new(|panic| {
        terminal::restore();
        notice(panic);
        std::process::exit(FAILED.into())
    }));
    run_to_end(async || {
        show_warnings()?;
        let client = client()?;
        work(&client).await.map_err(|error| with_hint(with_expiry(&client, error)))
    })
}

fn with_hint(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref().and_then(hints::for_error) {
        Some(hint) => anyhow::anyhow!("{error:#}; {hint}"),
        None => error,
    }
}

/// Says so if the sandbox that is missing has removed itself.
fn with_expiry(client: &Client, error: anyhow::Error) -> anyhow::Error {
    let Some(berth_client::Error::NoSuchSandbox(name)) = error.downcast_ref() else { return error };
    match client.home().expiry_of(name) {
        Ok(Some(when_and_why)) => {
            anyhow::anyhow!("there is no sandbox {name}: one of that name removed itself {when_and_why}")
        }
        Ok(None) => error,
        Err(unreadable) => anyhow::anyhow!("{error} ({unreadable})"),
    }
}

/// `servers` are the commands of other fronts, which share the help, the manual and the completions.
pub fn parse(arguments: Vec<OsString>, servers: Vec<clap::Command>) -> Invocation {
    let server_names: Vec<String> = servers.iter().map(|server| server.get_name().into()).collect();
    let mut tree = Cli::command().subcommands(servers);
    let command = arguments.get(1).map(|word| word.to_string_lossy().into_owned()).unwrap_or_default();
    let mut matches = match tree.try_get_matches_from_mut(arguments) {
        Ok(matches) => matches,
        Err(error) => return Invocation::Exit(explain(error, &command)),
    };
    if let Some((name, arguments)) = matches.subcommand()
        && server_names.iter().any(|server| server == name)
    {
        return Invocation::Server(name.into(), arguments.clone());
    }
    match Cli::from_arg_matches_mut(&mut matches) {
        Ok(cli) => Invocation::Own(Box::new(OwnCommand { command: cli.command, tree })),
        Err(error) => Invocation::Exit(explain(error, &command)),
    }
}

/// Shows help as it is, and any other of clap's errors on one line.
fn explain(mut error: clap::Error, command: &str) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        return ExitCode::from(match error.print() {
            Err(error) => report(&error.into()),
            Ok(()) if error.use_stderr() => FAILED,
            Ok(()) => 0,
        });
    }
    let hint = match (error.kind(), error.get(ContextKind::InvalidArg)) {
        (ErrorKind::InvalidSubcommand, _) => hints::for_command(command),
        (ErrorKind::UnknownArgument, Some(flag)) => hints::for_flag(command, &flag.to_string()),
        _ => None,
    };
    if let Some(hint) = hint {
        notice(hint);
        return ExitCode::from(FAILED);
    }
    // That advises to pass an unknown flag as a value, which is never what was meant.
    error.remove(ContextKind::Suggested);
    let text = error.to_string();
    let lines = text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    // The first word is "error:".
    let cause = lines.flat_map(str::split_whitespace).skip(1).collect::<Vec<_>>().join(" ").replace(" tip:", ";");
    match Cli::command().find_subcommand(command) {
        Some(_) => notice(format_args!("{cause}; see `berth {command} --help`")),
        None => notice(format_args!("{cause}; see `berth --help`")),
    }
    ExitCode::from(FAILED)
}

/// Runs `work` with the user's settings, and turns its result into the exit status.
pub fn with_client(host: Arc<dyn Host>, work: impl AsyncFnOnce(Client) -> Result<u8>) -> ExitCode {
    run_to_end(async || work(Client::new(Settings::load()?, host)).await)
}

fn run_to_end(work: impl AsyncFnOnce() -> Result<u8>) -> ExitCode {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let status = runtime.block_on(work());
        match status.as_ref().err().and_then(anyhow::Error::downcast_ref::<Interrupted>) {
            Some(interrupted) => {
                runtime.shutdown_timeout(TIDY_TIMEOUT);
                interrupted.raise()?;
            }
            None => runtime.shutdown_background(),
        }
        status
    };
    ExitCode::from(run().unwrap_or_else(|error| report(&error)))
}
