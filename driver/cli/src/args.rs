//! The commands and their help.

use std::path::PathBuf;
use std::time::Duration;

use berth_client::image::{Reference, Source};
use berth_client::{GuestPort, Name, Port, Position, Transport, text};
use clap::{Args, Parser, Subcommand};

use crate::example::example;
use crate::filter::{Filter, Selection};
use crate::listing::{ObjectStyle, Style};
use crate::logs::LogsArgs;
use crate::options::{CreateArgs, ExecArgs, RunArgs};
use crate::shape::duration;
use crate::smoke::SmokeArgs;
use crate::ssh::SshArgs;
use crate::target::Target;

use crate::transfer::CopyArgs;
use crate::update::UpdateArgs;
use crate::volumes::VolumeCommand;

/// Runs untrusted code in Linux microVMs
#[derive(Debug, Parser)]
#[command(name = "berth", version, after_help = "Example:\n  berth run builtin uname -a")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

fn position(text: &str) -> Result<Position, &'static str> {
    let offset = |text: &str| text.parse().map_err(|_| "write byte offsets as OUT or OUT,ERR");
    let (stdout, stderr) = text.split_once(',').map_or((text, None), |(stdout, stderr)| (stdout, Some(stderr)));
    Ok(Position::At { stdout: offset(stdout)?, stderr: stderr.map(offset).transpose()? })
}

#[derive(Debug, Clone, Copy, Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

fn guest_port(text: &str) -> Result<GuestPort, &'static str> {
    let (number, transport) = Transport::split_off(text);
    Ok(GuestPort { number: number.parse().map_err(|_| "write a port, such as 80 or 53/udp")?, transport })
}

// Deferred, so that a start builds the options of one command only.
#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Boot a sandbox, run a command as its main process, and stop when that exits
    #[command(after_help = example!("run -v .:/src -w /src python:3.12 python main.py"))]
    Run(Box<RunArgs>),
    /// Boot a sandbox with no main process
    #[command(after_help = example!("create --name dev -m 2G builtin"))]
    Create(Box<CreateArgs>),
    /// Run a process in a sandbox
    #[command(after_help = example!("exec -it dev sh"))]
    Exec(ExecArgs),
    /// Stream a process's output, then exit with its status
    #[command(after_help = example!("attach --from 4096,0 dev/build"))]
    Attach {
        /// Also write its standard input
        #[arg(short, long)]
        interactive: bool,
        /// Byte offsets to resume at [default: the oldest kept]
        #[arg(long, value_name = "OUT[,ERR]", value_parser = position)]
        from: Option<Position>,
        #[arg(value_name = "S[/ID]")]
        process: Target,
    },
    /// Print a process's kept output
    #[command(after_help = example!("logs -f dev/build"))]
    Logs(LogsArgs),
    /// Wait for a process, and exit with its status
    #[command(after_help = example!("wait dev/build"))]
    Wait {
        /// Give up after this long with status 124, and leave the process running
        #[arg(long, value_name = "TIME", value_parser = duration)]
        timeout: Option<Duration>,
        #[arg(value_name = "S[/ID]")]
        process: Target,
    },
    /// Signal a process's group
    #[command(after_help = example!("kill -s TERM dev/build"))]
    Kill {
        /// A name or a number
        #[arg(short, long, default_value = "KILL", value_parser = text::signal)]
        signal: u8,
        /// Signal all that it has started, also if it has exited
        #[arg(long)]
        tree: bool,
        #[arg(value_name = "S[/ID]")]
        process: Target,
    },
    /// List sandboxes
    #[command(after_help = example!("ps -a"))]
    Ps {
        /// Include stopped and crashed ones
        #[arg(short, long)]
        all: bool,
        /// Only those that match: label=K[=V], name=PART, status=STATE, ancestor=IMAGE or volume=NAME
        #[arg(short, long, value_name = "K=V")]
        filter: Vec<Filter>,
        #[command(flatten)]
        style: Style,
    },
    /// List the Linux processes in a sandbox, with what exited processes have left behind
    #[command(after_help = example!("top dev"))]
    Top {
        #[command(flatten)]
        format: Format,
        sandbox: Name,
    },
    /// List a sandbox's published ports
    #[command(after_help = example!("port web 80"))]
    Port {
        sandbox: Name,
        /// Print only the host's addresses for this one
        #[arg(value_parser = guest_port)]
        guest_port: Option<GuestPort>,
    },
    /// List a sandbox's processes
    #[command(after_help = example!("procs --json dev"))]
    Procs {
        #[command(flatten)]
        format: Format,
        sandbox: Name,
    },
    /// List a sandbox's channels
    #[command(after_help = example!("channels -a dev"))]
    Channels {
        /// Include closed ones, each with why it closed and who closed it
        #[arg(short, long)]
        all: bool,
        #[command(flatten)]
        format: Format,
        sandbox: Name,
    },
    /// Describe a sandbox
    #[command(after_help = example!("inspect --json dev"))]
    Inspect {
        #[command(flatten)]
        style: ObjectStyle,
        sandbox: Name,
    },
    /// Print a sandbox's event log
    #[command(after_help = example!("events -f dev"))]
    Events {
        /// Go on until the sandbox ends
        #[arg(short, long)]
        follow: bool,
        #[command(flatten)]
        format: Format,
        sandbox: Name,
    },
    /// Show what a sandbox uses
    #[command(after_help = example!("stats dev"))]
    Stats {
        #[command(flatten)]
        format: Format,
        sandbox: Name,
    },
    /// Stop sandboxes, and keep their disks
    #[command(after_help = example!("stop -t 30 dev"))]
    Stop {
        /// How long processes get to end by themselves
        #[arg(short, long, alias = "timeout", default_value_t = 10, value_name = "SECONDS")]
        time: u32,
        #[command(flatten)]
        selection: Selection,
    },
    /// Stop sandboxes, and boot them again
    #[command(after_help = example!("restart dev"))]
    Restart {
        /// How long processes get to end by themselves
        #[arg(short, long, alias = "timeout", default_value_t = 10, value_name = "SECONDS")]
        time: u32,
        #[arg(required = true)]
        sandboxes: Vec<Name>,
    },
    /// Save sandboxes' memory and give it back to the host, until `start` goes on from there
    #[command(after_help = example!("suspend dev"))]
    Suspend {
        #[arg(required = true)]
        sandboxes: Vec<Name>,
    },
    /// Change sandboxes' expiry, network, ports and labels now, and their size from the next start
    #[command(after_help = example!("update --ttl 2h -p 8080:80 dev"))]
    Update(Box<UpdateArgs>),
    /// Give a sandbox another name
    #[command(after_help = example!("rename dev old-dev"))]
    Rename { sandbox: Name, new_name: Name },
    /// Boot stopped or crashed sandboxes again, or wake suspended ones
    #[command(after_help = example!("start dev"))]
    Start {
        #[arg(required = true)]
        sandboxes: Vec<Name>,
    },
    /// Remove sandboxes and their disks
    #[command(after_help = example!("rm -f dev"))]
    Rm {
        /// Kill running ones, and ignore missing ones
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        selection: Selection,
    },
    /// Stop sandboxes' CPUs
    #[command(after_help = example!("pause dev"))]
    Pause {
        #[arg(required = true)]
        sandboxes: Vec<Name>,
    },
    /// Let paused or suspended sandboxes go on
    #[command(visible_alias = "unpause", after_help = example!("resume dev"))]
    Resume {
        #[arg(required = true)]
        sandboxes: Vec<Name>,
    },
    /// Log in to a sandbox with OpenSSH
    #[command(after_help = example!("ssh --session work dev"))]
    Ssh(SshArgs),
    /// Print the SSH configuration under which NAME.berth is a host
    #[command(after_help = example!("ssh-config --install && scp notes.txt dev.berth:"))]
    SshConfig {
        /// Include it from ~/.ssh/config instead
        #[arg(long)]
        install: bool,
    },
    /// Join the standard streams to a sandbox's SSH server
    #[command(hide = true)]
    SshProxy {
        #[arg(long)]
        home: PathBuf,
        host: String,
    },
    /// Copy a file or a folder into a sandbox, or out of it, whether or not it runs
    #[command(after_help = example!("cp ./project dev:/work"))]
    Cp(CopyArgs),
    /// List what a sandbox has added (A), changed (C) and deleted (D) against its image
    #[command(after_help = example!("diff dev"))]
    Diff {
        #[command(flatten)]
        format: Format,
        sandbox: Name,
    },
    /// Store a sandbox's files and configuration as a new image
    #[command(after_help = example!("commit -c 'WORKDIR /app' dev app:1"))]
    Commit {
        /// A Dockerfile's CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME or WORKDIR
        #[arg(short, long, value_name = "INSTRUCTION")]
        change: Vec<String>,
        sandbox: Name,
        #[arg(value_parser = Reference::new_name)]
        image: Reference,
    },
    /// Make, list and remove named volumes
    #[command(subcommand, after_help = example!("volume create --size 20G cache"))]
    Volume(VolumeCommand),
    /// Lead a host port to a guest port, until interrupted
    #[command(after_help = example!("forward dev 8080:80"))]
    Forward {
        sandbox: Name,
        /// Host port 0 picks a free one
        #[arg(value_name = "[[ADDRESS:]HOST_PORT:]GUEST_PORT[/udp]")]
        port: Port,
    },
    /// Fetch an image into the store
    #[command(after_help = example!("pull python:3.12"))]
    Pull { image: Source },
    /// Store the images of an OCI or `docker save` archive
    #[command(after_help = example!("load app.tar"))]
    Load {
        /// [default: standard input]
        file: Option<PathBuf>,
        /// The same as FILE
        #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
        input: Option<PathBuf>,
    },
    /// Write stored images as an archive that Docker, Podman and skopeo load
    #[command(after_help = example!("save -o app.tar app:1"))]
    Save {
        /// [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Send a stored image to the registry that its name begins with
    #[command(after_help = example!("push registry.example.com/app:1"))]
    Push { image: Reference },
    /// Give a stored image one more name
    #[command(after_help = example!("tag app:1 registry.example.com/app:1"))]
    Tag {
        image: String,
        #[arg(value_parser = Reference::new_name)]
        new_name: Reference,
    },
    /// List stored images
    #[command(after_help = example!("images"))]
    Images {
        #[command(flatten)]
        style: Style,
    },
    /// Remove stored images
    #[command(after_help = example!("rmi python:3.12"))]
    Rmi {
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Show what images, sandboxes, volumes, snapshots and templates take on the host
    #[command(after_help = example!("df -v"))]
    Df {
        /// List each one
        #[arg(short, long)]
        verbose: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Remove boot templates and leftovers
    #[command(after_help = example!("prune -a"))]
    Prune {
        /// Also remove every image that no sandbox or snapshot uses
        #[arg(short, long)]
        all: bool,
        /// For Docker's scripts: berth never asks
        #[arg(short, long, hide = true)]
        force: bool,
    },
    /// Save a sandbox's memory and disk, with its processes running
    #[command(after_help = example!("snapshot dev clean"))]
    Snapshot {
        /// Save only the disk, from which a restore boots. That works on both engines, and for a stopped sandbox
        #[arg(long)]
        disk_only: bool,
        sandbox: Name,
        name: Name,
    },
    /// Resume a snapshot as a new sandbox, or in place of the one that it was taken of
    #[command(after_help = example!("restore clean dev"))]
    Restore { name: Name, sandbox: Name },
    /// Make running copies of a sandbox
    #[command(after_help = example!("fork dev try1 try2"))]
    Fork {
        /// Copy only the disk, and boot from that. That works on both engines, and for a stopped sandbox
        #[arg(long)]
        disk_only: bool,
        sandbox: Name,
        #[arg(required = true)]
        new: Vec<Name>,
    },
    /// List or remove snapshots
    #[command(after_help = example!("snapshots rm clean"))]
    Snapshots {
        #[command(flatten)]
        format: Format,
        #[command(subcommand)]
        action: Option<SnapshotsAction>,
    },
    /// Describe berth on this host
    #[command(after_help = example!("info"))]
    Info {
        #[command(flatten)]
        style: ObjectStyle,
    },
    /// Print berth's version, and that of its protocol
    #[command(after_help = example!("version"))]
    Version {
        #[command(flatten)]
        style: ObjectStyle,
    },
    /// Check this host, and say how to fix what it lacks
    #[command(after_help = example!("doctor"))]
    Doctor {
        /// Also run the smoke test and a short benchmark, and write all of it to one file
        #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "berth-report.txt")]
        report: Option<PathBuf>,
    },
    /// Test this host end to end
    #[command(after_help = example!("smoke --junit report.xml"))]
    Smoke(SmokeArgs),
    /// Build the guest kernel, once
    #[command(after_help = example!("setup --source linux-6.12.tar.xz"))]
    Setup {
        /// A Linux 6.12 tarball [default: that of Debian's linux-source-6.12]
        #[arg(long, value_name = "FILE")]
        source: Option<PathBuf>,
        /// Build it even if it is cached
        #[arg(long)]
        force: bool,
    },
    /// Print a shell's completion script
    #[command(after_help = example!("completions bash > ~/.local/share/bash-completion/completions/berth"))]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(Debug, Subcommand)]
pub enum SnapshotsAction {
    /// Remove snapshots
    #[command(after_help = example!("snapshots rm clean"))]
    Rm {
        #[arg(required = true)]
        names: Vec<Name>,
    },
}
