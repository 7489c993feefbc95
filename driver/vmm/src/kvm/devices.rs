//! Puts each device on the bus, and gives it a thread to be served on.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use kvm_ioctls::VmFd;

use super::bus::Bus;
use super::mmio::Transport;
use super::worker::Worker;
use crate::config::Volume;
use crate::error::{During, Error};
use crate::virtio::Device;
use crate::virtio::balloon::Balloon;
use crate::virtio::block::{Block, Extent};
use crate::virtio::fs::Fs;
use crate::virtio::vsock::Vsock;

pub struct Disks {
    pub image: Vec<Extent>,
    pub own: File,
    pub volumes: Vec<Volume>,
}

pub struct Devices {
    pub vsock_transport: Arc<Transport>,
    pub volume_transports: Vec<Arc<Transport>>,
    /// For the disks and the balloon. Each disk that is written has its own, since the host may keep a writer waiting.
    pub storage: Vec<Worker>,
    /// Apart, since the file server may keep it waiting.
    pub shares: Option<Worker>,
}

impl Devices {
    pub fn plug(
        vm: &Arc<VmFd>,
        bus: &mut Bus,
        vsock: &Vsock,
        disks: Disks,
        file_server: Option<UnixStream>,
        control: &Arc<OwnedFd>,
    ) -> Result<Self, Error> {
        let new_worker = || Worker::new(control.clone());
        let mut reading = new_worker();
        let mut storage = vec![new_worker()];
        // Snapshots rely on this order, so a new device goes after the balloon.
        plug(vm, bus, &mut reading, Block::joined(disks.image).during("open the image")?)?;
        plug(vm, bus, &mut storage[0], Block::new(disks.own, false).during("open a disk")?)?;
        let vsock_transport = bus.attach(vm, vsock.identity())?;
        plug(vm, bus, &mut reading, Balloon)?;
        let mut shares = None;
        if let Some(socket) = file_server {
            plug(vm, bus, shares.insert(new_worker()), Fs::new(socket).during("make the device for shares")?)?;
        }
        let mut volume_transports = Vec::new();
        for Volume { file, read_only } in disks.volumes {
            let worker = if read_only { &mut reading } else { storage.push_mut(new_worker()) };
            volume_transports.push(plug(vm, bus, worker, Block::new(file, read_only).during("open a volume")?)?);
        }
        storage.push(reading);
        Ok(Self { vsock_transport, volume_transports, storage, shares })
    }
}

/// Gives a device the next place on the bus, and has the worker serve it.
fn plug(
    vm: &Arc<VmFd>,
    bus: &mut Bus,
    worker: &mut Worker,
    device: impl Device + 'static,
) -> Result<Arc<Transport>, Error> {
    let transport = bus.attach(vm, device.identity())?;
    worker.add(transport.clone(), Box::new(device));
    Ok(transport)
}
