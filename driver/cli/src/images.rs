//! The slow commands, with their progress: those that move images, and building the kernel.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use berth_client::image::{Digest, Progress, Reference};
use berth_client::{AtomicWrite, Client, Name};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use crate::output::{binary_stdout, check_binary_stdin, notice, say, say_plain};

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

pub async fn commit(client: &Client, sandbox: &Name, image: &Reference, instructions: &[String]) -> Result<()> {
    let bar = bar("{spinner} {bytes} committed, {bytes_per_sec}");
    let image = client.commit(sandbox, image, instructions, |count| bar.inc(count as u64)).await?;
    drop(bar);
    say(image.record.id)
}

pub fn load(client: &Client, file: Option<PathBuf>) -> Result<()> {
    let path = match file.filter(|path| path != Path::new("-")) {
        Some(path) => path,
        None => check_binary_stdin().map(|()| "/dev/stdin".into())?,
    };
    say_plain(client.images().load(&path, &Bars::default())?.iter().map(|image| &image.record.name))
}

/// A file appears whole or not at all.
pub fn save(client: &Client, images: &[String], output: Option<PathBuf>) -> Result<()> {
    let Some(path) = output.filter(|path| path != Path::new("-")) else {
        return Ok(client.images().save(images, binary_stdout()?)?);
    };
    let cannot_write = || format!("cannot write {}", path.display());
    if path.exists() && !path.is_file() {
        return Ok(client.images().save(images, std::fs::File::create(&path).with_context(cannot_write)?)?);
    }
    // A file that is a link stays one.
    let real_path = path.canonicalize().unwrap_or(path.clone());
    let target = AtomicWrite::to(&real_path);
    let file = target.begin().with_context(cannot_write)?;
    client.images().save(images, &file.file)?;
    target.finish(file).with_context(cannot_write)
}

pub fn build_kernel(client: &Client, source: Option<&Path>, force: bool) -> Result<()> {
    let spinner = bar("{elapsed_precise} step {pos}: {wide_msg}");
    let on_terminal = std::io::stderr().is_terminal();
    let kernel = berth_client::kernel::build(client.settings(), client.host(), source, force, |step| {
        match spinner.position() {
            0 => notice("building the guest kernel; it takes about 2,000 steps, and 8 minutes on 2 cores"),
            count if count % 200 == 0 && !on_terminal => notice(format_args!("step {count}: {step}")),
            _ => {}
        }
        spinner.set_message(berth_client::text::plain(step));
        spinner.inc(1);
    });
    drop(spinner);
    say(kernel?.display())
}
