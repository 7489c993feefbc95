//! The `berth` program: the command line, the gateway driver, and each sandbox's keeper.

mod cli;
mod gateway;

use std::process::ExitCode;

const STARTING_COMMANDS: [&str; 5] = ["run", "create", "start", "restore", "fork"];

fn main() -> ExitCode {
    // SAFETY: nothing has run yet, so there is one thread.
    unsafe { berth_runtime::bulk::keep_freed_frames() };
    let arguments: Vec<_> = std::env::args_os().collect();
    match &arguments[..] {
        // SAFETY: there is still one thread, and no value owns a descriptor.
        [_, command, boot] if command == berth::keeper::KEEPER_COMMAND => unsafe {
            berth::keeper::main(&boot.to_string_lossy())
        },
        [program, flags @ ..] if std::path::Path::new(program).ends_with(gateway::DRIVER_NAME) => {
            cli::main([&["berth".into(), "serve".into()], flags].concat())
        }
        [_, command, ..] if STARTING_COMMANDS.iter().any(|starting| command == starting) => {
            // SAFETY: as above.
            unsafe { berth::keeper::stand_by() };
            cli::main(arguments)
        }
        _ => cli::main(arguments),
    }
}
