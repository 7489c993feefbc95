//! The user's terminal.

use std::io::{self, IsTerminal};

use berth::WindowSize;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use parking_lot::Mutex;

static COOKED: Mutex<Option<Termios>> = Mutex::new(None);

pub fn size() -> WindowSize {
    let of = |fd| {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the request writes one `winsize`.
        unsafe { libc::ioctl(fd, libc::TIOCGWINSZ, &mut size) };
        (size.ws_row > 0).then_some(WindowSize { rows: size.ws_row, columns: size.ws_col })
    };
    (0..3).find_map(of).unwrap_or(WindowSize { rows: 24, columns: 80 })
}

/// Passes every key on as it is typed, until it is dropped.
pub struct Raw(());

impl Raw {
    pub fn enter() -> Option<Self> {
        let cooked = io::stdin().is_terminal().then(|| tcgetattr(io::stdin()).ok())??;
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
    COOKED.lock().take().map(|cooked| tcsetattr(io::stdin(), SetArg::TCSANOW, &cooked));
}

/// Finds Ctrl-P Ctrl-Q in what is typed, even across reads.
#[derive(Default)]
pub struct DetachKeys {
    held: bool,
}

impl DetachKeys {
    /// What to pass on, and whether to detach after it.
    pub fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        let mut passed = Vec::with_capacity(typed.len() + 1);
        for &key in typed {
            match (std::mem::replace(&mut self.held, key == 0x10), key) {
                (true, 0x11) => return (passed, true),
                (held, _) => passed.extend(held.then_some(0x10).into_iter().chain((!self.held).then_some(key))),
            }
        }
        (passed, false)
    }
}
