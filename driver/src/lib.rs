//! berth runs untrusted code in Linux microVMs, and tracks sandbox, process and channel apart.
//!
//! This library does all that the `berth` command does. Each sandbox has a keeper process, which is the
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

mod builder;
mod error;
mod files;
mod home;
mod host;
mod info;
#[doc(hidden)]
pub mod keeper;
pub mod kernel;
pub mod net;
mod process;
#[doc(hidden)]
pub mod program;
mod released;
mod sandbox;
pub mod ssh;
mod storage;
pub mod text;
mod update;

pub use berth_client::{ChangeKind, FileChange, Input, Output, Remote, TaskInfo, Times, Usage, UsageKind, VolumeInfo};
pub use berth_image as image;
pub use berth_model::{
    Account, ChannelState, Engine, ExitStatus, Fixtures, GuestFile, LogLevel, Offsets, OnDisconnect, OnExpire,
    Position, ProcessEvent, ProcessId, ProcessState, Side, Stream, WindowSize,
};
pub use builder::SandboxBuilder;
pub use error::{Error, Result};
pub use home::{Berth, BerthBuilder};
pub use info::{ChannelInfo, Event, Happening, ProcessInfo, SandboxInfo, SnapshotInfo, Stats};
pub use process::{Process, Streams};
pub use released::channel::{ChannelKind, Close, CloseReason};
pub use released::engine::EngineChoice;
pub use released::name::Name;
pub use released::network::{Network, Port, Rule};
pub use released::options::{Options, Volume};
pub use released::process::{Exec, ProcessSpec, View};
pub use released::refusal::Refusal;
pub use released::settings::Settings;
pub use released::state::State;
pub use sandbox::{Events, Forward, Sandbox};
pub use update::Update;
