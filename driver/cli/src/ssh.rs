//! `ssh`, `ssh-config`, and the proxy that OpenSSH runs.

use std::ffi::OsString;
use std::fs;
use std::io::{self, IsTerminal};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use berth_client::ssh::{self, SUFFIX};
use berth_client::{AtomicWrite, Capability, Client, Name, ProcessId, SESSION_VARIABLE};
use clap::Args;
use nix::sys::signal::Signal;

use crate::output::say;

/// How long a proxy whose client has left waits for a stalled guest.
const DISCONNECT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

/// OpenSSH's status for a failure of its own.
const SSH_FAILED: u8 = 255;

#[derive(Debug, Args)]
pub struct SshArgs {
    /// Log in as this user [default: the sandbox's]
    #[arg(short, long)]
    user: Option<String>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Name the session, so that it outlives its connection and the same name joins it again [default: BERTH_SESSION]
    #[arg(short, long, value_name = "ID")]
    session: Option<ProcessId>,
    sandbox: Name,
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Becomes the OpenSSH client, or returns its status.
pub async fn log_in(client: &Client, SshArgs { user, tty, session, sandbox: name, command }: SshArgs) -> Result<u8> {
    // So that a sandbox that is not there is berth's failure, with berth's status.
    let (sandbox, ()) = client.awake(&name, async |sandbox| sandbox.ready().await).await?;
    if session.is_some() || std::env::var_os(SESSION_VARIABLE).is_some_and(|id| !id.is_empty()) {
        sandbox.require(Capability::SshSessions)?;
    }
    let mut openssh = Command::new("ssh");
    openssh.args(["-F", "none"]).args(user.iter().flat_map(|user| ["-l", user])).args(tty.then_some("-tt"));
    openssh.envs(session.map(|id| (SESSION_VARIABLE, id.to_string())));
    for option in ssh::options(client.settings())? {
        openssh.arg("-o").arg(option);
    }
    openssh.args(["-o", "LogLevel ERROR", "--", &format!("{name}{SUFFIX}")]).args(&command);
    let stdout = fs::File::from(nix::unistd::dup(io::stdout())?);
    if !command.is_empty() && !tty && !stdout.is_terminal() {
        return run_into(openssh, stdout);
    }
    Err(cannot_run(openssh.exec()))
}

fn cannot_run(error: io::Error) -> anyhow::Error {
    anyhow!("cannot run ssh: {error}; install openssh-client, or use `berth exec -it`")
}

/// OpenSSH discards output that it cannot write, and tells only its own server of that. So the output passes through
/// here, and a failure ends the connection.
fn run_into(mut openssh: Command, mut stdout: fs::File) -> Result<u8> {
    // SAFETY: the closure makes one system call.
    unsafe { openssh.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let mut child = openssh.stdout(Stdio::piped()).spawn().map_err(cannot_run)?;
    pump(child.stdout.as_mut().context("ssh has no output")?, &mut stdout).context("cannot write stdout")?;
    Ok(child.wait()?.code().map_or(SSH_FAILED, |code| code as u8))
}

pub fn config(client: &Client, install: bool) -> Result<()> {
    let block = format!("Host *{SUFFIX}\n  {}", ssh::options(client.settings())?.join("\n  "));
    if !install {
        return say(block);
    }
    let folder = std::env::home_dir().context("there is no home folder; set HOME")?.join(".ssh");
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    // A file that is a link stays one.
    let replace = |path: &Path, text: &[u8]| AtomicWrite::to(&path.canonicalize().unwrap_or(path.into())).write(text);
    replace(&folder.join("berth.conf"), format!("{block}\n").as_bytes())?;
    let config = folder.join("config");
    let include = "Include berth.conf";
    let present = if config.try_exists()? { fs::read(&config)? } else { Vec::new() };
    // At the top, because it would otherwise belong to the last `Host` above it.
    if !String::from_utf8_lossy(&present).lines().any(|line| line.trim() == include) {
        replace(&config, &[include.as_bytes(), b"\n\n", &present].concat())?;
    }
    say(config.display())
}

pub async fn proxy(client: &Client, host: &str) -> Result<()> {
    let name = host.strip_suffix(SUFFIX).unwrap_or(host).parse()?;
    let connection = client.awake(&name, async |sandbox| sandbox.connect_ssh().await).await?.1.into_std()?;
    connection.set_nonblocking(false)?;
    let inward = connection.try_clone()?;
    // OpenSSH hangs its proxy up right after its goodbye, which the guest must still hear to record a clean end.
    nix::sys::signal::SigSet::from(nix::sys::signal::SIGHUP).thread_block()?;
    std::thread::spawn(move || {
        // If the connection has broken, the other direction ends too.
        let _ = pump(&mut io::stdin(), &mut &inward).and(inward.shutdown(std::net::Shutdown::Write));
        std::thread::sleep(DISCONNECT_TIMEOUT);
        std::process::exit(0)
    });
    let mut stdout = fs::File::from(nix::unistd::dup(io::stdout())?);
    // However it ends, the client has seen that for itself.
    let _ = tokio::task::spawn_blocking(move || pump(&mut &connection, &mut stdout)).await;
    Ok(())
}

/// Hides what the streams are from `copy`, which would splice them, and so lock a pipe while it waits for a socket.
fn pump(source: &mut dyn io::Read, sink: &mut dyn io::Write) -> io::Result<u64> {
    io::copy(&mut io::BufReader::with_capacity(128 << 10, source), sink)
}
