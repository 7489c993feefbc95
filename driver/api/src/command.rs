//! `berth api`.

use std::net::SocketAddr;
use std::path::PathBuf;

use berth_client::text;
use clap::Args;

pub const COMMAND: &str = "api";

#[derive(Debug, Clone, Args)]
pub struct ApiArgs {
    /// Listen on this Unix socket [default, without --listen: api.sock under BERTH_HOME]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Listen on TCP, for callers that have the key in BERTH_API_KEY or --key-file
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub listen: Option<SocketAddr>,
    /// Read the key from this file
    #[arg(long, value_name = "FILE", requires = "listen")]
    pub key_file: Option<PathBuf>,
    /// Serve HTTPS with this chain of certificates, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["listen", "tls_key"])]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Serve plain HTTP off loopback, where anyone on the way can read the key
    #[arg(long, requires = "listen", conflicts_with = "tls_cert")]
    pub no_tls: bool,
    /// End when this process does
    #[arg(long, value_name = "PID")]
    pub end_with: Option<i32>,
    /// Print the OpenAPI document, and exit
    #[arg(long, exclusive = true)]
    pub openapi: bool,
    #[command(flatten)]
    pub caps: Caps,
    #[command(flatten)]
    pub permits: Permits,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Args)]
pub struct Caps {
    /// Make no sandbox while there are this many
    #[arg(long, value_name = "N")]
    pub max_sandboxes: Option<usize>,
    /// Start none that would take those which run past this many CPUs
    #[arg(long, value_name = "N")]
    pub max_cpus: Option<u32>,
    /// Start none that would take those which run past this much memory
    #[arg(long, value_name = "SIZE", value_parser = memory_cap)]
    pub max_memory: Option<u64>,
}

#[derive(Debug, Clone, Default, Args)]
pub struct Permits {
    /// Let callers over TCP share what is in this folder
    #[arg(long, value_name = "DIR", requires = "listen")]
    pub allow_share: Vec<PathBuf>,
    /// Let them use images from the host's files and its Docker
    #[arg(long, requires = "listen")]
    pub allow_image_files: bool,
    /// Let them choose a kernel, or the emulated engine
    #[arg(long, requires = "listen")]
    pub allow_kernels: bool,
    /// Let them publish ports on the host
    #[arg(long, requires = "listen")]
    pub allow_ports: bool,
    /// Let them use the value of this variable as a secret
    #[arg(long, value_name = "NAME", requires = "listen")]
    pub allow_variable: Vec<String>,
    /// Let their sandboxes and pulls reach private addresses and the host
    #[arg(long, requires = "listen")]
    pub allow_private: bool,
}

fn memory_cap(size: &str) -> anyhow::Result<u64> {
    let bytes = text::size(size)?;
    anyhow::ensure!(bytes >= 128 << 20, "no sandbox fits in {bytes} bytes; write a size such as 4G");
    Ok(bytes)
}

pub fn command() -> clap::Command {
    clap::Command::new(COMMAND)
        .about("Serve the HTTP API, which the SDKs use")
        .after_help("Example:\n  berth api --listen 127.0.0.1:3000 --key-file key")
        .defer(ApiArgs::augment_args)
}
