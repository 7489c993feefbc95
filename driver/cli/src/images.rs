//! Progress for the slow commands: fetching an image, and building the kernel.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::Result;
use berth_client::Client;
use berth_client::image::{Digest, Progress};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use crate::output::{notice, say};

/// It shows only on a terminal, and goes when it is dropped.
pub fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("our templates are valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// One bar for each layer.
#[derive(Default)]
pub struct Bars {
    layers: Mutex<HashMap<Digest, ProgressBar>>,
    all: OnceLock<MultiProgress>,
}

impl Progress for Bars {
    fn layer(&self, stage: &'static str, digest: &Digest, done: u64, total: u64) {
        let mut layers = self.layers.lock();
        let add = || {
            self.all.get_or_init(MultiProgress::new).add(
                bar("{prefix} {msg:11} {wide_bar} {bytes}/{total_bytes}").with_prefix(digest.hex()[..12].to_owned()),
            )
        };
        let bar = layers.entry(digest.clone()).or_insert_with(add);
        if bar.message() != stage {
            bar.set_length(total);
            bar.set_message(stage);
        }
        bar.set_position(done);
    }
}

pub fn build_kernel(client: &Client, source: Option<&Path>, force: bool) -> Result<()> {
    let spinner = bar("{elapsed_precise} step {pos}: {wide_msg}");
    let on_terminal = std::io::stderr().is_terminal();
    let kernel = berth_client::kernel::build(client.settings(), client.host(), source, force, |step| {
        match spinner.position() {
            0 => notice("building the guest kernel; it takes about 2,000 steps, and 7 minutes on 2 cores"),
            count if count % 200 == 0 && !on_terminal => notice(format_args!("step {count}: {step}")),
            _ => {}
        }
        spinner.set_message(berth_client::text::plain(step));
        spinner.inc(1);
    });
    drop(spinner);
    say(kernel?.display())
}
