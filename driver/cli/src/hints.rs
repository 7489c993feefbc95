//! What to use in place of a command or a flag of Docker's that berth lacks, or of one that has failed.

use berth_client::{Code, Error, Refusal};

/// Each with the spellings that it is for.
#[rustfmt::skip]
const COMMANDS: &[(&[&str], &str)] = &[
    (&["build", "buildx", "builder"], "prepare a sandbox and `berth commit` it, or build with Docker and run docker-daemon:NAME"),
    (&["container"], "leave that word out, as in `berth ps` and `berth rm`"),
    (&["image"], "use `berth images`, `rmi`, `pull`, `push`, `tag`, `save`, `load` or `prune -a`"),
    (&["system"], "use `berth df`, `berth prune` or `berth info`"),
    (&["login", "logout"], "log in with Docker or Podman, whose logins berth reads"),
    (&["network"], "sandboxes share no network; use --net, --allow and -p"),
    (&["compose", "stack", "service", "swarm"], "start each sandbox with `berth run -d --label`"),
    (&["export"], "use `berth commit` and `berth save`, or `berth cp S:PATH -`"),
    (&["import"], "use `berth load`, or `berth cp - S:/` and `berth commit`"),
    (&["history"], "an image is kept as one disk; see `berth images`"),
    (&["checkpoint"], "use `berth snapshot` or `berth suspend`"),
    (&["search"], "use the registry's own search, and `berth pull`"),
    (&["ls", "list"], "use `berth ps` or `berth images`"),
];

/// Each with the commands that it is for, and the spellings.
#[rustfmt::skip]
const FLAGS: &[(&[&str], &[&str], &str)] = &[
    (NEW, &["--privileged", "--cap-add", "--security-opt"], "root has every capability in its own VM, so leave it out"),
    (NEW, &["--cap-drop"], "run as another user with --user; the VM is the boundary"),
    (NEW, &["--restart"], "nothing restarts a sandbox by itself; run `berth start` from a systemd unit"),
    (NEW, &["--gpus", "--device", "--device-cgroup-rule"], "a guest gets no device of the host's; share files with -v"),
    (NEW, &["--platform"], "only linux/amd64 runs, so leave it out"),
    (NEW, &["-P", "--publish-all", "--expose"], "publish each port with -p 0:PORT"),
    (NEW, &["--link", "--network-alias", "--ip", "--ip6", "--mac-address"], "publish a port with -p, and reach it with --allow host.berth.internal:PORT"),
    (NEW, &["--volumes-from", "--volume-driver"], "name each volume with -v NAME:PATH"),
    (NEW, &["--pid", "--ipc", "--uts", "--userns", "--cgroupns", "--cgroup-parent", "--runtime", "--isolation"], "each sandbox has a kernel of its own; use `berth exec` to share one"),
    (SIZED, &["--memory-swap", "--memory-reservation", "--memory-swappiness", "--kernel-memory", "--oom-kill-disable", "--oom-score-adj"], "a guest has no swap; size it with --memory"),
    (SIZED, &["-c", "--cpu-shares", "--cpu-quota", "--cpu-period", "--cpuset-cpus", "--cpuset-mems"], "use --cpus, which may be a fraction"),
    (SIZED, &["--pids-limit"], "use --ulimit nproc=N with --user; each process also has a limit by the sandbox's memory"),
    (NEW, &["--storage-opt"], "size the disk with --disk"),
    (NEW, &["--sysctl"], "the kernel is the sandbox's own, so write to /proc/sys in it"),
    (NEW, &["--log-driver", "--log-opt"], "output is recorded for `berth logs`, up to --keep-output"),
    (NEW, &["--health-cmd", "--health-interval", "--health-retries", "--health-timeout", "--health-start-period", "--no-healthcheck"], "berth runs no health checks; probe with `berth exec`"),
    (NEW, &["--stop-timeout"], "give the time to `berth stop -t`"),
    (NEW, &["--group-add"], "use --user USER:GROUP, or list the user in the image's /etc/group"),
    (NEW, &["--cidfile"], "-d prints the name, and --name chooses it"),
    (NEW, &["--label-file"], "give each with --label"),
    (NEW, &["--domainname"], "use --hostname"),
    (NEW, &["--dns-option", "--dns-opt"], "use --dns and --dns-search"),
    (&["run"], &["-a", "--attach", "--sig-proxy"], "a foreground run has every stream and passes signals on; otherwise use -d"),
    (&["create"], &["--entrypoint", "-i", "--interactive", "-t", "--tty", "--rm", "-d", "--init"], "`create` has no main process; use `berth run -d`"),
    (&["run", "exec", "attach"], &["--detach-keys"], "the keys are always Ctrl-P Ctrl-Q"),
    (&["exec"], &["--privileged"], "use --user root"),
    (&["attach"], &["--no-stdin"], "input is passed on only with -i"),
    (&["attach"], &["--sig-proxy"], "`berth logs -f` passes no signal on"),
    (&["start"], &["-a", "--attach", "-i", "--interactive"], "run `berth start`, and then `berth attach`"),
    (&["stop", "restart"], &["-s", "--signal"], "give --stop-signal to `run`, or use `berth kill -s`"),
    (&["rm"], &["-v", "--volumes"], "every volume has a name and outlasts its sandboxes; use `berth volume prune`"),
    (&["rmi"], &["-f", "--force"], "remove the sandboxes and snapshots that use the image first"),
    (&["logs"], &["--until", "--details"], "use -t and --since"),
    (&["ps"], &["-s", "--size"], "use `berth df -v`"),
    (&["ps"], &["-n", "--last", "-l", "--latest"], "sort `--format '{{.CreatedAt}} {{.Name}}'`"),
    (&["ps", "images"], &["--no-trunc", "--digests"], "--json cuts nothing short"),
    (&["images"], &["-a", "--all", "-f", "--filter"], "every image is listed; pick from --json or --format"),
    (&["stats"], &["--no-stream", "--format"], "it prints once; use --json"),
    (&["events"], &["--since", "--until", "--filter", "--format"], "pick from --json"),
    (&["inspect"], &["--type", "-s", "--size"], "it describes sandboxes; see `berth images --json` and `berth df -v`"),
    (&["commit"], &["-m", "--message", "-a", "--author"], "put it in a label with -c 'LABEL KEY=VALUE'"),
    (&["commit"], &["-p", "--pause", "--no-pause"], "the processes always stand still, so leave it out"),
    (&["cp"], &["-a", "--archive"], "use --chown, or `-` for a tar stream with its owners"),
    (&["cp"], &["-L", "--follow-link"], "name the link's target, or end a folder with /."),
    (&["cp", "pull", "push", "load", "run", "create"], &["-q", "--quiet"], "progress shows only on a terminal, so leave it out"),
    (&["pull", "push"], &["-a", "--all-tags", "--platform"], "name each tag; the platform is linux/amd64"),
    (&["update"], &["--restart"], "nothing restarts a sandbox by itself; run `berth start` from a systemd unit"),
    (&["prune"], &["--volumes"], "use `berth volume prune`"),
    (&["prune"], &["--filter"], "use `berth rm --filter`"),
    (&["volume"], &["-d", "--driver", "-o", "--opt", "--label", "-f", "--filter"], "a volume has only a name and a --size, and `volume ls` shows who uses each"),
];

const NEW: &[&str] = &["run", "create"];
const SIZED: &[&str] = &["run", "create", "update"];

pub fn for_command(command: &str) -> Option<String> {
    let (_, hint) = COMMANDS.iter().find(|(spellings, _)| spellings.contains(&command))?;
    Some(format!("berth has no `{command}`; {hint}"))
}

pub fn for_flag(command: &str, flag: &str) -> Option<String> {
    let flag = flag.split('=').next().unwrap_or(flag);
    let (.., hint) =
        FLAGS.iter().find(|(commands, spellings, _)| commands.contains(&command) && spellings.contains(&flag))?;
    Some(format!("`berth {command}` has no {flag}; {hint}"))
}

/// A remedy that only the command line has.
pub fn for_error(error: &Error) -> Option<&'static str> {
    match error {
        Error::Refused(Refusal::NoSuchProcess(id)) if id.is_main() => {
            Some("only `run` makes a main one, so write SANDBOX/ID, or use `berth stop`")
        }
        Error::Refused(Refusal::IdTaken(_)) => Some("with --replace, this one takes its place"),
        _ if error.code() == Code::ProcessEnded => Some("`berth kill --tree` ends what it has left behind"),
        _ => None,
    }
}
