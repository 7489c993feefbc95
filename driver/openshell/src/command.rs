//! `berth serve`, and how a gateway calls it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;

pub const COMMAND: &str = "serve";
/// The file name that a gateway looks for.
pub const DRIVER_NAME: &str = "openshell-driver-vm";
pub(crate) const UNSUPPORTED: &str =
    "berth does not support OpenShell 0.1 gateways; use a gateway from v0.0.91 to v0.0.111";

#[derive(Debug, Clone, Args)]
pub struct ServeArgs {
    /// Link berth into DIR, where the gateway finds it, and exit [default: ~/.local/libexec/openshell]
    #[arg(long, value_name = "DIR", num_args = 0..=1)]
    pub install: Option<Option<PathBuf>>,
    /// Let --install set aside a driver that is there
    #[arg(long, requires = "install")]
    pub force: bool,
    /// The Unix socket to listen on
    #[arg(long, env = "OPENSHELL_COMPUTE_DRIVER_SOCKET", value_name = "PATH")]
    pub bind_socket: Option<PathBuf>,
    /// Answer only this process, and end with it
    #[arg(long, value_name = "PID")]
    pub expected_peer_pid: Option<i32>,
    /// Answer any process of this user
    #[arg(long)]
    pub allow_same_uid_peer: bool,
    /// The gateway's URL, as the host reaches it
    #[arg(long, env = "OPENSHELL_GRPC_ENDPOINT", value_name = "URL")]
    pub openshell_endpoint: Option<http::Uri>,
    /// Where requests and tokens are kept [default: gateway under BERTH_HOME]
    #[arg(long, env = "OPENSHELL_VM_DRIVER_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// The image of a request that names none
    #[arg(long, env = "OPENSHELL_SANDBOX_IMAGE", default_value = "", value_name = "IMAGE")]
    pub default_image: String,
    /// Virtual CPUs, unless a request has a limit
    #[arg(long, env = "OPENSHELL_VM_DRIVER_VCPUS", default_value_t = 2)]
    pub vcpus: u8,
    /// Memory, unless a request has a limit
    #[arg(long, env = "OPENSHELL_VM_DRIVER_MEM_MIB", default_value_t = 2048)]
    pub mem_mib: u32,
    /// The size of each writable disk
    #[arg(long, env = "OPENSHELL_VM_OVERLAY_DISK_MIB", default_value_t = 4096)]
    pub overlay_disk_mib: u32,
    /// The gateway's authority, for an https endpoint
    #[arg(long, env = "OPENSHELL_VM_TLS_CA", value_name = "FILE")]
    pub guest_tls_ca: Option<PathBuf>,
    /// The supervisors' client certificate
    #[arg(long, env = "OPENSHELL_VM_TLS_CERT", value_name = "FILE")]
    pub guest_tls_cert: Option<PathBuf>,
    /// The supervisors' client key
    #[arg(long, env = "OPENSHELL_VM_TLS_KEY", value_name = "FILE")]
    pub guest_tls_key: Option<PathBuf>,
    /// error, warn, info, debug or trace
    #[arg(long, env = "OPENSHELL_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    pub log_level: String,
    /// Send traces to this OTLP collector, by gRPC
    #[arg(long, env = "OPENSHELL_OTLP_ENDPOINT", value_name = "URL")]
    pub otlp_endpoint: Option<String>,
    /// Accepted, and unused: berth needs none
    #[arg(long, value_name = "IMAGE")]
    pub bootstrap_image: Option<String>,
    /// Accepted, and unused
    #[arg(long, value_name = "N")]
    pub krun_log_level: Option<u32>,
}

/// Whether these are the arguments of a gateway whose contract berth does not speak.
pub fn refuse_newer(arguments: &[OsString]) -> Option<&'static str> {
    let newer = arguments.iter().any(|argument| argument == "--grpc-endpoint" || argument == "--admission-config-json");
    (newer && arguments.get(1).is_some_and(|command| command == COMMAND)).then_some(UNSUPPORTED)
}

pub fn command() -> clap::Command {
    clap::Command::new(COMMAND)
        .about("Be the `vm` compute driver of an OpenShell gateway")
        .version(env!("CARGO_PKG_VERSION"))
        .after_help("Example:\n  berth serve --install")
        .defer(ServeArgs::augment_args)
}

/// A gateway runs the program under the driver's name, with the options alone. That stands for `berth serve`.
pub fn as_command(arguments: &[OsString]) -> Vec<OsString> {
    match arguments {
        [program, options @ ..] if Path::new(program).ends_with(DRIVER_NAME) => {
            [&["berth".into(), COMMAND.into()], options].concat()
        }
        _ => arguments.to_vec(),
    }
}
