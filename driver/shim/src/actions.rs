//! What containerd runs the program for: to start a shim, to be one, and to clean up after one.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail};
use async_trait::async_trait;
use berth_client::Client;
use containerd_shim::publisher::RemotePublisher;
use containerd_shim::util::{timestamp, write_str_to_file};
use containerd_shim::{Config, DeleteResponse, Error, ExitSignal, Flags, StartOpts};

use crate::bundle::Bundle;
use crate::events::Events;
use crate::process::KILLED;
use crate::service::Service;
use crate::traces;

const RUNTIME: &str = "io.containerd.berth.v2";
const USAGE: &str = "containerd runs this program. By hand, it takes only `collect`, which removes what is unused";

/// The library makes the shim, and has no way to hand it anything.
static CLIENT: OnceLock<Client> = OnceLock::new();

pub async fn run(client: Client) -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let flags = containerd_shim::parse(&arguments).map_err(|error| anyhow!("{error}; {USAGE}"))?;
    if flags.version {
        println!("containerd-shim-berth-v2 {}", env!("CARGO_PKG_VERSION"));
        return Ok(());
    }
    if flags.action == "collect" {
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(tracing::Level::WARN).init();
        return traces::collect(&client).await;
    }
    if flags.id.is_empty() {
        bail!(USAGE);
    }
    CLIENT.get_or_init(|| client);
    // Keepers are no children of the shim's, and the client waits for those that it has.
    let config = Config { no_reaper: true, no_sub_reaper: true, ..Config::default() };
    containerd_shim::run::<Shim>(RUNTIME, Some(config)).await;
    Ok(())
}

struct Shim {
    client: Client,
    namespace: String,
    id: String,
    containerd: String,
    exit: Arc<ExitSignal>,
}

fn other(error: anyhow::Error) -> Error {
    Error::Other(format!("{error:#}"))
}

impl Shim {
    /// containerd runs each action in the bundle's folder.
    fn bundle(&self) -> Result<Bundle> {
        Bundle::read(&self.namespace, &self.id, std::env::current_dir()?)
    }

    /// containerd asks for this also after a container that has been deleted in good order.
    async fn clean_up(&self) -> Result<()> {
        if !Path::new("config.json").exists() {
            return Ok(());
        }
        let bundle = self.bundle()?;
        if bundle.group() == bundle.id {
            let address = containerd_shim::socket_address(&self.containerd, &self.namespace, &self.id);
            crate::cgroups::unless_absent(std::fs::remove_file(address.trim_start_matches("unix://")))?;
        }
        traces::remove(&self.client, &bundle).await
    }
}

#[async_trait]
impl containerd_shim::Shim for Shim {
    type T = Service;

    async fn new(_runtime: &str, flags: &Flags, _config: &mut Config) -> Self {
        Self {
            client: CLIENT.get().expect("`run` has set it").clone(),
            namespace: flags.namespace.clone(),
            id: flags.id.clone(),
            containerd: flags.address.clone(),
            exit: Arc::default(),
        }
    }

    async fn start_shim(&mut self, options: StartOpts) -> containerd_shim::Result<String> {
        let address = containerd_shim::spawn(options, self.bundle().map_err(other)?.group(), Vec::new()).await?;
        // From this, containerd finds the shim again after a restart.
        write_str_to_file("address", &address).await?;
        Ok(address)
    }

    async fn delete_shim(&mut self) -> containerd_shim::Result<DeleteResponse> {
        self.clean_up().await.map_err(other)?;
        Ok(DeleteResponse { exit_status: KILLED, exited_at: Some(timestamp()?).into(), ..Default::default() })
    }

    async fn wait(&mut self) {
        self.exit.wait().await;
    }

    async fn create_task_service(&self, publisher: RemotePublisher) -> Service {
        log_to_containerd();
        let events = Events::new(publisher, self.namespace.clone());
        Service::new(self.client.clone(), self.namespace.clone(), events, self.exit.clone())
    }
}

/// containerd copies this FIFO into its own log. While that is down, what does not fit is dropped.
fn log_to_containerd() {
    match File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("log") {
        Ok(fifo) => tracing_subscriber::fmt().with_writer(Arc::new(fifo)).with_max_level(tracing::Level::WARN).init(),
        Err(error) => eprintln!("cannot open containerd's log: {error}"),
    }
}
