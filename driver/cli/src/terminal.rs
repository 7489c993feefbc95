//! The user's terminal.

use std::io;

use berth_client::WindowSize;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use parking_lot::Mutex;

use crate::output::notice;

const DEFAULT_SIZE: WindowSize = WindowSize { rows: 24, columns: 80 };
const CTRL_P: u8 = 0x10;
const CTRL_Q: u8 = 0x11;

static COOKED: Mutex<Option<Termios>> = Mutex::new(None);

/// That of the first standard stream that is a terminal.
pub fn size() -> WindowSize {
    for fd in 0..3 {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the request writes one `winsize`.
        if unsafe { libc::ioctl(fd, libc::TIOCGWINSZ, &mut size) } == 0 && size.ws_row > 0 {
            return WindowSize { rows: size.ws_row, columns: size.ws_col };
        }
    }
    DEFAULT_SIZE
}

/// Passes every key on as it is typed, until it is dropped.
pub struct Raw(());

impl Raw {
    /// `None` if standard input is no terminal.
    pub fn enter() -> Option<Self> {
        let cooked = tcgetattr(io::stdin()).ok()?;
        let mut raw = cooked.clone();
        cfmakeraw(&mut raw);
        *COOKED.lock() = Some(cooked);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).ok().map(Self)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        restore();
    }
}

/// For a thread that ends the program.
pub fn restore() {
    if let Some(cooked) = COOKED.lock().take()
        && let Err(error) = tcsetattr(io::stdin(), SetArg::TCSANOW, &cooked)
    {
        notice(format_args!("cannot restore the terminal: {error}; run `reset`"));
    }
}

/// Finds Ctrl-P Ctrl-Q in what is typed, even across reads.
#[derive(Default)]
pub struct DetachKeys {
    /// The last key was Ctrl-P, and has not been passed on.
    held: bool,
}

pub struct Typed {
    pub passed: Vec<u8>,
    /// Whether to detach after what is passed.
    pub detach: bool,
}

impl DetachKeys {
    pub fn filter(&mut self, keys: &[u8]) -> Typed {
        let mut passed = Vec::with_capacity(keys.len() + 1);
        for &key in keys {
            if self.held && key == CTRL_Q {
                return Typed { passed, detach: true };
            }
            if self.held {
                passed.push(CTRL_P);
            }
            self.held = key == CTRL_P;
            if !self.held {
                passed.push(key);
            }
        }
        Typed { passed, detach: false }
    }
}
