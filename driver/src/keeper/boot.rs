//! Brings a guest from nothing to ready: cold, from a template, or from a snapshot.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use berth_protocol::control::{Hello, Question, Setup, ShareMount};
use berth_protocol::frame::Frame;
use berth_protocol::message::{CopyJob, Request};
use berth_runtime::link::Link;
use berth_vmm::{Launch, Share, Snapshot};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::Receiver;

use super::machine::Machine;
use super::template::{self, Template};
use super::{Booted, Keeper, exec, guest};
use crate::error::{Error, Result, at, invalid};
use crate::sandbox::history;
use crate::sandbox::snapshot::open_machine;
use crate::{Process, ProcessId, stored, text};

static INITRAMFS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/initramfs"));

/// Generous, because a slow host is not a dead guest, and a dead guest says so by itself.
const BOOT_PATIENCE: Duration = Duration::from_secs(180);
const TEMPLATE_PATIENCE: Duration = Duration::from_secs(30);

pub async fn boot<'k>(keeper: &'k Arc<Keeper>, child_ends: &mut Receiver<()>) -> Result<&'k Booted> {
    let (began, disk) = (Instant::now(), keeper.folder.disk());
    let template = Template::of(keeper).filter(|_| !disk.exists());
    let mut started = None;
    if let Some(template) = &template
        && let Some(snapshot) = template.take(&disk)
    {
        started = start(keeper, Some(snapshot), TEMPLATE_PATIENCE, child_ends).await.ok();
        if started.is_none() {
            template.discard();
            fs::remove_file(&disk).map_err(at(&disk))?;
        }
    }
    let from_template = started.is_some();
    let (machine, link, hello) = match started {
        Some(started) => started,
        None => {
            if !disk.exists() {
                template::blank_disk(&keeper.folder.home, keeper.spec.options.disk, &disk)?;
            }
            start(keeper, keeper.boot.snapshot.as_deref().map(open_machine).transpose()?, BOOT_PATIENCE, child_ends)
                .await?
        }
    };
    if let Some(template) = template.filter(|_| !from_template) {
        // A template only saves time, so a sandbox boots all the same if there is no room for one.
        let _ = template.save(&machine, &disk).await;
    }

    history::forget_main(&keeper.folder);
    let restored = keeper.boot.snapshot.is_some();
    if !restored && keeper.spec.options.main.is_some() {
        keeper.processes.withdraw(&ProcessId::main());
    }
    keeper.processes.reconcile(keeper, if restored { &hello.processes } else { &[] });
    keeper.status.send_modify(|status| status.vmm_pid = machine.vmm_pid());
    let guest = guest::Guest::new(keeper, link);
    let prepare = async {
        guest.ask(Question::Setup(setup(keeper).into())).await?;
        for (source, destination) in keeper.spec.options.uploads.iter().filter(|_| !restored) {
            upload(keeper, &machine, source, destination).await?;
        }
        Ok(())
    };
    guarded(&machine, BOOT_PATIENCE, child_ends, prepare).await?;
    let booted = keeper.booted.get_or_init(|| Booted { machine, guest, took: began.elapsed(), from_template });
    keeper.supervisor.watch("heartbeat", guest::heartbeat(keeper.clone()));
    if restored && hello.processes.iter().any(|process| process.id.is_main()) {
        exec::watch_main(keeper);
    }
    Ok(booted)
}

/// Awaits a step of the boot, unless the machine dies or takes too long.
async fn guarded<T>(
    machine: &Machine,
    patience: Duration,
    child_ends: &mut Receiver<()>,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    let why = tokio::select! {
        biased;
        why = machine.death(child_ends) => why,
        result = step => return result,
        () = tokio::time::sleep(patience) => format!("it was not ready after {} s", patience.as_secs()),
    };
    invalid(format!(
        "the guest did not boot: {why}; check --kernel and --memory, or run `berth doctor`{}",
        machine.console_quote()
    ))
}

async fn start(
    keeper: &Keeper,
    snapshot: Option<Snapshot>,
    patience: Duration,
    child_ends: &mut Receiver<()>,
) -> Result<(Machine, Link, Hello)> {
    let (folder, options) = (&keeper.folder, &keeper.spec.options);
    let disk = stored::private()
        .create(false)
        .open(folder.disk())
        .and_then(|disk| disk.lock().map(|()| disk))
        .map_err(at(folder.disk()))?;
    let share = |volume: &crate::Volume| Share {
        folder: volume.host.clone(),
        read_only: volume.read_only,
        guest_owner: keeper.spec.owner,
    };
    if let Some(gone) = options.volumes.iter().find(|volume| !volume.host.is_dir()) {
        return invalid(format!("the shared folder {} is gone; create it again", gone.host.display()));
    }
    let launch = Launch {
        engine: keeper.boot.engine,
        vcpus: options.cpus,
        memory_bytes: options.memory,
        kernel: File::open(&keeper.boot.kernel).map_err(at(&keeper.boot.kernel))?,
        initramfs: INITRAMFS,
        image: File::open(folder.image()).map_err(at(folder.image()))?,
        disk,
        shares: options.volumes.iter().map(share).collect(),
        snapshot,
        agent_port: berth_protocol::VSOCK_PORT,
    };
    // SAFETY: the keeper starts no thread until its guest has booted.
    let (machine, mut link) = unsafe { Machine::launch(launch, folder) }?;
    let hello = async {
        match link.next().await.map(Frame::into_open) {
            Ok(hello) => hello.map_err(|error| {
                Error::Invalid(format!("the guest's agent cannot be understood: {error}; boot it afresh"))
            }),
            // The machine has died, and will say why.
            Err(berth_runtime::link::LinkError::Ended | berth_runtime::link::LinkError::Io(_)) => {
                std::future::pending().await
            }
            Err(error) => invalid(format!("the guest's agent cannot be understood: {error}; boot it afresh")),
        }
    };
    let hello = guarded(&machine, patience, child_ends, hello).await?;
    Ok((machine, link, hello))
}

fn setup(keeper: &Keeper) -> Setup {
    let options = keeper.spec.options.clone();
    let mount = |(index, volume): (usize, crate::Volume)| ShareMount {
        tag: Share::tag(index),
        target: volume.guest,
        read_only: volume.read_only,
    };
    let mut shares: Vec<_> = options.volumes.into_iter().enumerate().map(mount).collect();
    // An outer folder is mounted before those inside it.
    shares.sort_by_key(|share| share.target.len());
    Setup {
        hostname: options.hostname.unwrap_or(keeper.spec.name.to_string()),
        since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        entropy: text::random(),
        env: options.env,
        workdir: options.workdir,
        user: options.user,
        shares,
        fixtures: options.fixtures,
    }
}

async fn upload(keeper: &Keeper, machine: &Machine, source: &std::path::Path, destination: &str) -> Result {
    let mut archive = Vec::new();
    berth_runtime::copy::pack(source, &mut archive)?;
    let link = machine.open(&Request::Copy(CopyJob::Unpack { destination: destination.into() })).await?;
    let helper = Process::open(keeper.spec.name.clone(), ProcessId::internal(0), link).await?;
    let (mut input, remote) = (helper.input(), helper.output());
    let send = async { input.write_all(&archive).await.and(input.shutdown().await) };
    let (output, _) = tokio::join!(remote, send);
    let output = output?;
    if output.status.success() {
        Ok(())
    } else {
        invalid(format!("cannot copy {destination} in: {}", String::from_utf8_lossy(&output.stderr).trim()))
    }
}
