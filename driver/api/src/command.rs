//! `berth api`.

use std::net::SocketAddr;
use std::path::PathBuf;

use berth_serving::{Caps, Permits};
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
    /// Also serve E2B's protocol there, and print the variables that point its SDKs to it
    #[arg(long, requires = "listen")]
    pub e2b: bool,
    /// The domain of its sandboxes' ports [default: berth.localhost, with the port of --listen]
    #[arg(long, value_name = "DOMAIN[:PORT]", requires = "e2b")]
    pub e2b_domain: Option<String>,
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

pub fn command() -> clap::Command {
    clap::Command::new(COMMAND)
        .about("Serve the HTTP API, which the SDKs use")
        .after_help("Example:\n  berth api --listen 127.0.0.1:3000 --key-file key")
        .defer(ApiArgs::augment_args)
}
