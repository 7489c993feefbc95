//! What the program prints, and the status that it ends with.

use std::collections::HashSet;
use std::fmt::{Debug, Display};
use std::io::{self, Write};

use berth_client::{Code, Error, Name, text};
use parking_lot::Mutex;
use tracing::field::Field;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// The status when berth itself has failed.
pub const FAILED: u8 = 125;
pub const TIMED_OUT: u8 = 124;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED_BY_SIGPIPE: u8 = 128 + libc::SIGPIPE as u8;

/// One line on standard error. If that is closed, there is nowhere to say so.
pub fn notice(message: impl Display) {
    drop(writeln!(io::stderr(), "berth: {}", text::plain(&message.to_string())));
}

/// From now on, prints each error that the library survives, once.
pub fn show_warnings() -> anyhow::Result<()> {
    let ours = Targets::new().with_target("berth", tracing::Level::WARN);
    Ok(tracing::subscriber::set_global_default(tracing_subscriber::registry().with(ours).with(Warnings::default()))?)
}

/// Those that have been printed.
#[derive(Default)]
struct Warnings(Mutex<HashSet<String>>);

impl<S: tracing::Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut parts = Vec::new();
        event.record(&mut |_: &Field, value: &dyn Debug| parts.push(format!("{value:?}")));
        let warning = parts.join(": ");
        if self.0.lock().insert(warning.clone()) {
            notice(warning);
        }
    }
}

/// Prints a result. Unlike `println!`, it does not panic if nobody reads it.
pub fn say(line: impl Display) -> anyhow::Result<()> {
    anyhow::Context::context(writeln!(io::stdout(), "{line}"), "cannot write stdout")
}

/// JSON escapes the other control characters by itself.
pub fn json_text(value: &impl serde::Serialize, pretty: bool) -> serde_json::Result<String> {
    let text = if pretty { serde_json::to_string_pretty(value) } else { serde_json::to_string(value) }?;
    Ok(text
        .chars()
        .map(|c| if c.is_control() && c > '~' { format!("\\u{:04x}", c as u32) } else { c.into() })
        .collect())
}

/// Standard output, for an archive.
pub fn binary_stdout() -> anyhow::Result<std::fs::File> {
    if io::IsTerminal::is_terminal(&io::stdout()) {
        anyhow::bail!("an archive is not for a terminal; send it to a file or a pipe");
    }
    Ok(nix::unistd::dup(io::stdout())?.into())
}

pub fn check_binary_stdin() -> anyhow::Result<()> {
    if io::IsTerminal::is_terminal(&io::stdin()) {
        anyhow::bail!("an archive cannot come from a terminal; pipe it in");
    }
    Ok(())
}

/// Prints text that a guest or an image may have chosen, a line at a time.
pub fn say_plain(lines: impl IntoIterator<Item = impl AsRef<str>>) -> anyhow::Result<()> {
    lines.into_iter().try_for_each(|line| say(text::plain(line.as_ref())))
}

/// Prints an error, and returns the status for it.
pub fn report(error: &anyhow::Error) -> u8 {
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return KILLED_BY_SIGPIPE;
    }
    // berth's own errors include their causes.
    if error.is::<Error>() || error.is::<berth_client::image::Error>() {
        notice(error);
    } else {
        notice(format_args!("{error:#}"));
    }
    match error.downcast_ref().map(Error::code) {
        Some(Code::NotExecutable) => NOT_EXECUTABLE,
        Some(Code::CommandNotFound) => NOT_FOUND,
        _ => FAILED,
    }
}

/// Goes on after a failure, and prints the name of each that worked. Returns the exit status.
pub async fn each(names: &[Name], act: impl AsyncFn(&Name) -> berth_client::Result) -> anyhow::Result<u8> {
    let mut status = 0;
    for name in names {
        match act(name).await {
            Ok(()) => say(name)?,
            Err(error) => status = report(&error.into()),
        }
    }
    Ok(status)
}
