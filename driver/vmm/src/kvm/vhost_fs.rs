//! A virtio-fs device whose queues a file server works on, over vhost-user.

use std::os::unix::net::UnixStream;

use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::mmio::Transport;
use crate::virtio::Identity;
use crate::{During, Error, Memory, Share};

/// The high-priority queue, and one for requests.
const QUEUES: usize = 2;
const TAG_LEN: usize = 36;

pub struct VhostFs(Frontend);

impl VhostFs {
    pub fn new(socket: UnixStream) -> Result<Self, Error> {
        let mut server = Frontend::from_stream(socket, QUEUES as u64);
        let mut greet = || {
            server.set_owner()?;
            server.get_features()?;
            server.get_protocol_features()?;
            server.set_protocol_features(VhostUserProtocolFeatures::empty())
        };
        greet().during("reach the file server")?;
        Ok(Self(server))
    }

    pub fn identity(&self, index: usize) -> Identity {
        let mut config = Share::tag(index).into_bytes();
        config.resize(TAG_LEN, 0);
        config.extend(1_u32.to_le_bytes());
        Identity { kind: VIRTIO_ID_FS, features: 0, queues: QUEUES, config }
    }

    /// From here on the guest's kicks and the server's interrupts pass through the kernel alone.
    pub fn activate(&self, memory: &Memory, features: u64, queues: &[Queue], device: &Transport) -> Result<(), Error> {
        let mut server = self.0.clone();
        let mut hand_over = || -> Result<(), Box<dyn std::error::Error>> {
            server.set_features(features | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())?;
            let regions = memory.iter().map(VhostUserMemoryRegionInfo::from_guest_region);
            server.set_mem_table(&regions.collect::<Result<Vec<_>, _>>()?)?;
            let host = |address| memory.get_host_address(GuestAddress(address)).map(|pointer| pointer as u64);
            for (index, queue) in queues.iter().enumerate() {
                let rings = VringConfigData {
                    queue_max_size: queue.max_size(),
                    queue_size: queue.size(),
                    desc_table_addr: host(queue.desc_table())?,
                    used_ring_addr: host(queue.used_ring())?,
                    avail_ring_addr: host(queue.avail_ring())?,
                    ..VringConfigData::default()
                };
                server.set_vring_num(index, queue.size())?;
                server.set_vring_addr(index, &rings)?;
                server.set_vring_base(index, 0)?;
                server.set_vring_call(index, &device.irq)?;
                server.set_vring_kick(index, &device.kicks[index])?;
                server.set_vring_enable(index, true)?;
            }
            Ok(())
        };
        hand_over().during("hand a shared folder's queues to the file server")
    }
}
