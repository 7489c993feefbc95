//! The parts of the agent, which every request is served from.

use std::sync::Arc;

use anyhow::{Context, Result};
use berth_runtime::supervisor::Supervisor;
use parking_lot::Mutex;

use crate::cgroup::Table;
use crate::children::Children;
use crate::disk::Disk;
use crate::extras::Extras;
use crate::freezer::Freezer;
use crate::mounts::{Copies, Volumes};
use crate::net::Network;
use crate::outbox::Outbox;
use crate::processes::Processes;
use crate::stores::Stores;
use crate::tickets::Tickets;
use crate::{root, usual};

pub struct Agent {
    pub disk: Disk,
    pub stores: Stores,
    pub volumes: Volumes,
    pub copies: Copies,
    pub extras: Mutex<Extras>,
    pub freezer: Freezer,
    pub children: Arc<Children>,
    pub processes: Arc<Processes>,
    pub network: Network,
    pub outbox: Arc<Outbox>,
    pub tickets: Tickets,
    pub supervisor: Supervisor,
}

impl Agent {
    /// Starts the tasks that need no keeper: the reaper, and those of the network.
    pub fn start(disk: Disk) -> Result<Self> {
        let supervisor = Supervisor::default();
        let outbox = Arc::new(Outbox::default());
        outbox.collect_warnings()?;
        usual::provide(&disk)?;
        let memory = root::memory()?;
        let children = Arc::new(Children::new(memory).context("preparing for processes")?);
        let reaper = children.clone();
        supervisor.watch("reaper", async move { reaper.reap().await });
        let processes = Arc::new(Processes::new(memory.total, children.clone(), outbox.clone()));
        supervisor.watch("memory", processes.trees.clone().watch_memory(Table::of_memory_events()?));
        let network = Network::start(&supervisor, &outbox).context("setting up the network")?;
        Ok(Self {
            stores: Stores::mount(&disk),
            disk,
            volumes: Volumes::default(),
            copies: Copies::default(),
            extras: Mutex::default(),
            freezer: Freezer::default(),
            children,
            processes,
            network,
            outbox,
            tickets: Tickets::default(),
            supervisor,
        })
    }
}
