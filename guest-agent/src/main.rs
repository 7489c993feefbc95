//! PID 1 of a berth guest. It mounts the root, owns every exit status, and serves the host over vsock.
//!
//! Run with arguments, it is instead one of its own helpers: the SFTP server, an end of a copy, or a job on files.

mod accounts;
mod agent;
mod bpf;
mod cgroup;
mod channels;
mod children;
mod confinement;
mod control;
mod copy;
mod disk;
mod extract;
mod extras;
mod file_jobs;
mod files;
mod fixtures;
mod freezer;
mod helper;
mod init;
mod layer;
mod mounts;
mod net;
mod outbox;
mod processes;
mod root;
mod screen;
mod setup;
mod sftp;
mod shares;
mod spawn;
mod ssh;
mod stores;
mod stream;
mod tasks;
mod tickets;
mod trees;
mod trust;
mod usual;
mod vsock_buffers;
mod warm;

use std::convert::Infallible;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_protocol::{Notice, VSOCK_PORT};
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use nix::sys::reboot::{RebootMode, reboot};
use vsock::{VMADDR_CID_ANY, VsockListener};

use crate::agent::Agent;

/// How long the keeper has to end the VM once it is told that the agent is failing. After that the console tells it.
const LAST_WORDS: Duration = Duration::from_millis(500);

fn main() -> ExitCode {
    if std::process::id() == 1 {
        let Err(error) = run_as_init();
        halt(&error);
        return ExitCode::FAILURE;
    }
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    match helper::run(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A copy's own errors include their causes.
            if error.is::<berth_runtime::copy::CopyError>() {
                eprintln!("{error}");
            } else {
                eprintln!("{error:#}");
            }
            ExitCode::FAILURE
        }
    }
}

fn run_as_init() -> Result<Infallible> {
    // SAFETY: nothing has run yet, so there is one thread.
    unsafe { berth_runtime::bulk::keep_freed_frames() };
    // Looking for events often keeps a short exec from waiting behind a bulk stream.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().event_interval(7).build()?;
    runtime.block_on(serve())
}

async fn serve() -> Result<Infallible> {
    let disk = root::mount_all().context("mounting the root")?;
    let agent = Arc::new(Agent::start(disk)?);
    warm::if_for_template();
    let listener = VsockListener::bind_with_cid_port(VMADDR_CID_ANY, VSOCK_PORT).context("listening on vsock")?;
    let listener = Fd::new(listener)?;
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN)?;
    let server = agent.clone();
    agent.supervisor.watch("vsock listener", async move {
        accept::serve(&listener, |socket| _ = tokio::spawn(channels::serve(server.clone(), socket))).await
    });
    agent.supervisor.watch("control", control::run(agent.clone()));

    let death = agent.supervisor.death().await;
    agent.outbox.notify(Notice::Failing(death.to_string()));
    nix::unistd::sync();
    tokio::time::sleep(LAST_WORDS).await;
    Err(death.into())
}

/// Says why the agent cannot go on, and ends the VM.
fn halt(error: &anyhow::Error) {
    // Unlike the console, the kernel's log is written out before the call returns.
    if std::fs::write("/dev/kmsg", format!("<0>berth-agent: {error:#}\n")).is_err() {
        eprintln!("berth-agent: {error:#}");
    }
    let Err(errno) = reboot(RebootMode::RB_AUTOBOOT);
    eprintln!("berth-agent: cannot reboot: {errno}");
}
