//! How a program becomes a keeper, or forks one. It is no part of the library's interface.

use std::sync::{Mutex, PoisonError};

use berth_keeper::Standby;
pub use berth_keeper::main;
pub use berth_model::call::KEEPER_COMMAND;

static STANDBY: Mutex<Option<Standby>> = Mutex::new(None);

/// Forks the keeper of the next sandbox that this process starts. If it starts none, that keeper ends with it.
///
/// # Safety
///
/// The process must have one thread and must own no descriptor above 2.
pub unsafe fn stand_by() {
    // SAFETY: our caller promises both.
    match unsafe { Standby::fork() } {
        Ok(standby) => *STANDBY.lock().unwrap_or_else(PoisonError::into_inner) = standby,
        Err(error) => tracing::debug!(%error, "no keeper stands by, so one will be started from the program"),
    }
}

pub(crate) fn take_standby() -> Option<Standby> {
    STANDBY.lock().unwrap_or_else(PoisonError::into_inner).take()
}
