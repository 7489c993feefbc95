//! The `berth-quick` program, which does a plain `exec` and hands every other command over.
//!
//! Starting a program costs in proportion to its size, and for the whole of berth that is half of an exec. So packages
//! install this one as `berth`, and the whole one beside it as `berth-main`.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use berth::program;
use berth_cli::{FAILED, QuickExec, notice};

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    if let Some(exec) = QuickExec::parse(&arguments, program::host()) {
        // SAFETY: nothing has started a thread yet.
        unsafe { berth_runtime::bulk::keep_freed_frames() };
        return exec.run();
    }
    let error = match std::env::current_exe() {
        Ok(own) => {
            let whole = own.with_file_name(if own.ends_with("berth-quick") { "berth" } else { "berth-main" });
            let error = Command::new(&whole).arg0(&arguments[0]).args(&arguments[1..]).exec();
            format!("{}: {error}", whole.display())
        }
        Err(error) => error.to_string(),
    };
    notice(format_args!("cannot run the rest of berth ({error}); keep the programs of its package in one folder"));
    ExitCode::from(FAILED)
}
