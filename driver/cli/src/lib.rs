//! The command line. Standard output carries only results; notices and progress go to standard error.

mod args;
mod attach;
mod commands;
mod doctor;
mod example;
mod filter;
mod hints;
mod images;
mod interrupt;
mod listing;
mod logs;
mod options;
mod output;
mod overview;
mod program;
mod quick;
mod report;
mod run;
mod shape;
mod signals;
mod smoke;
mod ssh;
mod target;
mod template;
mod terminal;
mod transfer;
mod update;
mod volumes;

pub use output::{FAILED, notice, say};
pub use program::{Invocation, OwnCommand, parse, with_client};
pub use quick::QuickExec;
pub use shape::Shape;
