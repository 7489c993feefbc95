//! The `berth` program: the command line, and each sandbox's keeper.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use berth::keeper::{self, KEEPER_COMMAND};
use berth::program;
use berth_cli::{FAILED, Invocation, notice};
use berth_model::call::HELPER_COMMAND;

const STARTING_COMMANDS: [&str; 6] = ["run", "create", "start", "restart", "restore", "fork"];
/// It has the servers, so that their libraries slow the start of no other command.
const SERVER_PROGRAM: &str = "berth-server";

fn main() -> ExitCode {
    // SAFETY: nothing has run yet, so there is one thread.
    unsafe { berth_runtime::bulk::keep_freed_frames() };
    if cfg!(target_feature = "crt-static") {
        program::use_built_in_lookups();
    }
    let arguments: Vec<_> = std::env::args_os().collect();
    match &arguments[..] {
        [_, command, boot] if command == KEEPER_COMMAND || command == HELPER_COMMAND => {
            // SAFETY: there is still one thread, and no value owns a descriptor.
            return unsafe { keeper::main(&boot.to_string_lossy()) };
        }
        // SAFETY: as above.
        [_, command, ..] if STARTING_COMMANDS.iter().any(|starting| command == starting) => unsafe {
            keeper::stand_by()
        },
        _ => {}
    }
    match program::parse(&arguments) {
        Invocation::Own(command) => command.run(program::host()),
        Invocation::Server(..) => {
            let Err(error) = hand_over(&arguments);
            notice(format_args!(
                "cannot run {SERVER_PROGRAM}: {error}; put it beside berth, or run `cargo build --release`"
            ));
            ExitCode::from(FAILED)
        }
        Invocation::Exit(status) => status,
    }
}

/// Becomes the servers' program, with the same process id and arguments.
fn hand_over(arguments: &[OsString]) -> std::io::Result<std::convert::Infallible> {
    let berth = std::env::current_exe()?;
    let mut server = Command::new(berth.with_file_name(SERVER_PROGRAM));
    Err(server.arg0(&arguments[0]).args(&arguments[1..]).env("BERTH_PROGRAM", berth).exec())
}
