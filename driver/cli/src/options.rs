//! The arguments of `run`, `create` and `exec`.

use std::time::Duration;

use berth_client::image::Source;
use berth_client::{Name, OnDisconnect, ProcessId, ProcessSpec};
use clap::Args;

use crate::shape::{Context, Shape, duration};
use crate::terminal;

fn on_disconnect(text: &str) -> Result<OnDisconnect, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "choose keep or kill")
}

#[derive(Debug, Args)]
pub struct Attachment {
    /// Pass standard input on
    #[arg(short, long)]
    pub interactive: bool,
    /// Give it a terminal; Ctrl-P Ctrl-Q detaches
    #[arg(short, long)]
    tty: bool,
    /// Leave it running, and print what to call it by
    #[arg(short, long)]
    pub detach: bool,
    /// Kill it and all that it started after this long, with status 124
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// What becomes of it if this client is killed
    #[arg(long, value_name = "keep|kill", value_parser = on_disconnect)]
    pub on_disconnect: Option<OnDisconnect>,
}

impl Attachment {
    pub fn spec(&self, argv: Vec<String>) -> ProcessSpec {
        let terminal = self.tty.then(terminal::size);
        ProcessSpec { argv, terminal, stdin: self.interactive, timeout: self.timeout, ..ProcessSpec::default() }
    }
}

#[derive(Debug, Args)]
pub struct RunArgs {
    /// Name the sandbox, and keep it afterwards
    #[arg(long)]
    pub name: Option<Name>,
    /// Remove it afterwards, even with --name or -d
    #[arg(long)]
    pub rm: bool,
    /// Run this instead of the image's entrypoint
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,
    /// With =false, make the main process PID 1 [default: false for /init, /sbin/init and systemd]
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(hide_possible_values = true, ignore_case = true, value_parser = clap::builder::BoolishValueParser::new())]
    pub init: Option<bool>,
    #[command(flatten)]
    pub attachment: Attachment,
    #[command(flatten)]
    pub shape: Shape,
    /// The image, then the command [default: the image's]
    #[arg(required = true, trailing_var_arg = true, value_names = ["IMAGE", "CMD"], num_args = 1..)]
    pub words: Vec<String>,
}

#[derive(Debug, Args)]
pub struct CreateArgs {
    /// [default: a random one]
    #[arg(long)]
    pub name: Option<Name>,
    #[command(flatten)]
    pub shape: Shape,
    /// A registry reference, a loaded name, builtin, oci:DIR, oci-archive:FILE, docker-archive:FILE or docker-daemon:NAME
    pub image: Source,
}

#[derive(Debug, Args)]
pub struct ExecArgs {
    /// Name the process. The same id and command again joins it, and starts nothing
    #[arg(long)]
    pub id: Option<ProcessId>,
    /// First kill any process with that id and all that it has started, and forget its output
    #[arg(long, requires = "id")]
    pub replace: bool,
    #[command(flatten)]
    pub attachment: Attachment,
    #[command(flatten)]
    pub context: Context,
    /// The sandbox, then the command
    #[arg(required = true, trailing_var_arg = true, value_names = ["S", "CMD"], num_args = 1..)]
    pub words: Vec<String>,
}

/// The first word, and the command after it. Nothing after the first word is an option of berth's.
pub fn split_command(words: &[String]) -> (&str, Vec<String>) {
    match words {
        [first, dashes, command @ ..] if dashes == "--" => (first, command.into()),
        [first, command @ ..] => (first, command.into()),
        [] => ("", Vec::new()),
    }
}
