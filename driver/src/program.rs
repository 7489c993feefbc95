//! What the programs share. It is no part of the library's interface.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;

use berth_cli::{FAILED, Invocation, Shape, notice};
use berth_client::Host;
use berth_mcp::McpArgs;
use clap::Args;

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
    let mcp = berth_mcp::command().defer(|command| Shape::augment_args(McpArgs::augment_args(command)));
    berth_cli::parse(arguments, vec![berth_api::command(), mcp, berth_openshell::command()])
}

/// The modules that `nsswitch.conf` names are made for the host's C library, which a static program does not use.
pub fn use_built_in_lookups() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const std::ffi::c_char, services: *const std::ffi::c_char) -> i32;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both strings are terminated, and the C library locks what it changes.
        if unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) } != 0 {
            notice(format_args!("cannot choose how {database:?} is looked up"));
        }
    }
}
