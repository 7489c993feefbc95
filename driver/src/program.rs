//! What the two programs share. It is no part of the library's interface.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;

use berth_cli::{FAILED, Invocation, notice};
use berth_client::Host;

use crate::host::ThisHost;

pub fn host() -> Arc<dyn Host> {
    Arc::new(ThisHost)
}

pub fn parse(arguments: &[OsString]) -> Invocation {
    let arguments = berth_openshell::as_command(arguments);
    if let Some(why) = berth_openshell::refuse_newer(&arguments) {
        notice(why);
        return Invocation::Exit(ExitCode::from(FAILED));
    }
    berth_cli::parse(arguments, vec![berth_openshell::command()])
}
