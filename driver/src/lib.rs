//! berth runs untrusted code in Linux microVMs, and tracks sandbox, process and channel apart.
//!
//! This is the library that the `berth` command is built on. Each sandbox has a keeper process, which is the
//! `berth` program: the library finds it in `BERTH_PROGRAM` or on `PATH`.
//!
//! ```
//! use berth::{Berth, Exec, Options};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let home = tempfile::tempdir()?;
//! let berth = Berth::from_env()?;
//! # let berth = Berth::new(berth::Settings { home: home.path().into(), ..berth.settings().clone() });
//! let image = berth.images().get(&"builtin".parse()?, &berth::image::Silent)?;
//! let options = Options { network: berth::Network::none(), ..berth.options() };
//! let sandbox = berth.create(&image, options).await?;
//!
//! let mut streams = sandbox.spawn(Exec::new(["tr", "a-z", "A-Z"]).stdin()).await?.into_streams();
//! streams.stdin.write_all(b"hello").await?;
//! streams.stdin.shutdown().await?;
//! let mut answer = String::new();
//! streams.stdout.read_to_string(&mut answer).await?;
//! assert_eq!(answer, "HELLO");
//! assert!(streams.exit.await??.success());
//!
//! // Under an id, asking again starts nothing. So after `Error::ChannelLost` it is safe to retry.
//! let job = Exec::new(["sh", "-c", "echo ran >> /log; cat /log"]).id("job".parse()?);
//! sandbox.spawn(job.clone()).await?.output().await?;
//! assert_eq!(sandbox.spawn(job).await?.output().await?.stdout, b"ran\n");
//!
//! berth.remove(sandbox.name(), true).await?;
//! # Ok(())
//! # }
//! ```

mod error;
mod home;
#[doc(hidden)]
pub mod keeper;
pub mod kernel;
pub mod net;
mod sandbox;
mod settings;
pub mod ssh;
mod stored;
pub mod text;

pub use berth_image as image;
pub use berth_protocol::channel::{ChannelKind, ChannelState, Close, CloseReason, Side};
pub use berth_protocol::control::{Account, Fixtures, GuestFile};
pub use berth_protocol::message::{
    ExitStatus, Offsets, Position, ProcessId, ProcessSpec, Refusal, Stream, View, WindowSize,
};
pub use berth_protocol::progress::ProcessEvent;
pub use berth_vmm::Engine;
pub use error::{Error, Result};
pub use home::{Berth, Name};
pub use net::policy::{Network, Rule};
pub use sandbox::call::OnDisconnect;
pub use sandbox::handle::{Events, Forward, Sandbox};
pub use sandbox::info::{ChannelInfo, Event, Happening, ProcessInfo, ProcessState, SandboxInfo, State, Stats};
pub use sandbox::process::{Exec, Input, Output, Process, Remote, Streams};
pub use sandbox::snapshot::SnapshotInfo;
pub use sandbox::spec::{Options, Port, Volume};
pub use settings::{EngineChoice, Settings};
