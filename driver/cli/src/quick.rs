//! An `exec` that needs nothing but a call to a keeper, for a program that has no more than that.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;

use berth_client::{Client, Host, OnExpire, Settings};
use clap::{Args, FromArgMatches};

use crate::options::{ExecArgs, split_command};
use crate::program::run_command;
use crate::run::{self, Running};

pub struct QuickExec {
    client: Client,
    arguments: ExecArgs,
}

impl QuickExec {
    /// `None` for any other command, and for whatever is wrong with this one: the whole program then tells of that.
    /// Nothing has been read from a stream by then.
    pub fn parse(arguments: &[OsString], host: Arc<dyn Host>) -> Option<Self> {
        let words = arguments.get(1..).filter(|words| words.first().is_some_and(|command| command == "exec"))?;
        let matches = ExecArgs::augment_args(clap::Command::new("exec")).try_get_matches_from(words).ok()?;
        let arguments = ExecArgs::from_arg_matches(&matches).ok()?;
        let client = Client::new(Settings::load().ok()?, host);
        let spec = client.home().sandbox(&split_command(&arguments.words).0.parse().ok()?).spec().ok()?;
        // That one may have to be woken.
        (spec.options.expiry.action != OnExpire::Suspend).then_some(Self { client, arguments })
    }

    pub fn run(self) -> ExitCode {
        run_command(|| Ok(self.client), async |client| run::exec(client, Running, self.arguments).await)
    }
}
