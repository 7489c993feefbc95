//! The `berth` program: the command line, the gateway driver, and each sandbox's keeper.

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    match &arguments[..] {
        // SAFETY: nothing has run yet, so there is one thread, and no value owns a descriptor.
        [_, command, boot] if command == berth::keeper::KEEPER_COMMAND => unsafe { berth::keeper::main(&boot.to_string_lossy()) },
        _ => cli::main(arguments),
    }
}
