//! PID 1 of a berth guest. It mounts the root, owns every exit status, and serves the host over vsock.
//!
//! Run with arguments, it is instead one of its own helpers: the SFTP server, or an end of a copy.

mod accounts;
mod cgroup;
mod channels;
mod children;
mod control;
mod fixtures;
mod net;
mod processes;
mod root;
mod setup;
mod spawn;
mod ssh;
mod vsock_buffers;

use std::convert::Infallible;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use berth_protocol::VSOCK_PORT;
use berth_protocol::control::Notice;
use berth_runtime::fd::Fd;
use berth_runtime::supervisor::Supervisor;
use berth_runtime::{accept, copy};
use nix::sys::reboot::{RebootMode, reboot};
use vsock::{VMADDR_CID_ANY, VsockListener};

/// The path by which a child starts one of the helpers.
const HELPER: &str = "/proc/self/exe";

pub struct Agent {
    children: children::Children,
    processes: processes::Processes,
    network: net::Network,
    outbox: control::Outbox,
    supervisor: Supervisor,
}

fn main() -> ExitCode {
    if std::process::id() == 1 {
        // SAFETY: nothing has run yet, so there is one thread.
        unsafe { berth_runtime::bulk::keep_freed_frames() };
        let Err(error) = runtime().and_then(|runtime| runtime.block_on(init()));
        // Unlike the console, the kernel's log is written out before the call returns.
        let _ = std::fs::write("/dev/kmsg", format!("<0>berth-agent: {error:#}\n"));
        let _ = reboot(RebootMode::RB_AUTOBOOT);
        return ExitCode::FAILURE;
    }
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    helper(&arguments).map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    // Looking for events often keeps a short exec from waiting behind a bulk stream.
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().event_interval(7).build()?)
}

fn helper(arguments: &[OsString]) -> Result<()> {
    let output = || {
        io::BufWriter::with_capacity(
            128 << 10,
            std::fs::File::from(nix::unistd::dup(io::stdout()).expect("stdout is open")),
        )
    };
    match arguments {
        [job] if job == "sftp" => runtime()?.block_on(ssh::sftp::serve()),
        [job, path] if job == "pack" => Ok(copy::pack(Path::new(path), output())?),
        [job, path] if job == "unpack" => {
            Ok(copy::unpack(io::BufReader::with_capacity(128 << 10, io::stdin()), None, Path::new(path), 0o7777)?)
        }
        _ => bail!("berth-agent runs only as PID 1 of a berth guest"),
    }
}

async fn init() -> Result<Infallible> {
    root::mount_all().context("mounting the root")?;
    let memory = root::memory()?;
    let agent = Arc::new(Agent {
        children: children::Children::new(memory).context("preparing for processes")?,
        processes: processes::Processes::new(memory.total),
        network: net::Network::new().context("setting up the network")?,
        outbox: control::Outbox::default(),
        supervisor: Supervisor::default(),
    });
    let listener =
        Fd::new(VsockListener::bind_with_cid_port(VMADDR_CID_ANY, VSOCK_PORT).context("listening on vsock")?)?;
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN)?;
    let (reaper, server, controller) = (agent.clone(), agent.clone(), agent.clone());
    agent.supervisor.watch("reaper", async move { reaper.children.reap().await });
    agent.supervisor.watch("vsock listener", async move {
        accept::serve(&listener, |socket| _ = tokio::spawn(channels::serve(server.clone(), socket))).await
    });
    net::start(&agent).context("starting the network")?;
    agent.supervisor.watch("control", async move { control::run(&controller).await });

    let death = agent.supervisor.death().await;
    agent.outbox.notify(Notice::Failing(death.to_string()));
    nix::unistd::sync();
    // The keeper ends the VM on hearing that. Should it not hear, the console tells it.
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    Err(death.into())
}
