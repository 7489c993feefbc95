//! What a login runs: its shell, its variables and its folder.

use std::path::Path;

use berth_protocol::{Code, ProcessSpec, Refusal};
use tracing::warn;

use super::request::{Job, Login};
use super::terminal;
use crate::children::{Command, Defaults, Role};
use crate::files::put;
use crate::helper::HELPER;

/// `/etc/profile` sets a PATH of its own on most distributions, and then reads this folder.
const PROFILE_FOLDER: &str = "/etc/profile.d";
const RESTORE_PATH: &str =
    "# Gives a login shell the PATH of its sandbox.\n[ -z \"${BERTH_PATH-}\" ] || PATH=$BERTH_PATH\n";

/// For a session that ends with its connection.
pub fn command(login: &Login, defaults: &Defaults) -> Result<Command, Refusal> {
    let shell = shell(login);
    let name = shell.rsplit('/').next().unwrap_or(shell);
    let (program, argv) = match &login.job {
        Job::Shell => (shell, vec![format!("-{name}").into()]),
        Job::Command(command) => (shell, vec![name.into(), "-c".into(), command.clone()]),
        Job::Sftp => (HELPER, vec!["berth-sftp".into(), "sftp".into()]),
    };
    let terminal = login.terminal.map(|size| terminal::open(size, &login.modes)).transpose();
    let terminal =
        terminal.map_err(|error| Refusal::new(Code::GuestFailed, format!("cannot open a terminal: {error}")))?;
    let mut env = environment(login, defaults);
    if let Some(Ok(path)) = terminal.as_ref().map(|terminal| nix::unistd::ttyname(&terminal.slave)) {
        env.push(("SSH_TTY".into(), path.display().to_string()));
    }
    let workdir = workdir(login, defaults);
    Ok(Command {
        program: program.into(),
        argv,
        env,
        workdir,
        user: login.user.clone(),
        terminal,
        stdin: true,
        role: Role::Workload,
    })
}

/// For a named session.
pub fn spec(login: &Login, defaults: &Defaults) -> Result<ProcessSpec, Refusal> {
    let shell = shell(login).to_owned();
    let argv = match &login.job {
        Job::Command(command) => match String::from_utf8(command.clone()) {
            Ok(command) => vec![shell, "-c".into(), command],
            Err(_) => return Err(Refusal::new(Code::InvalidArgument, "the command of a named session must be UTF-8")),
        },
        Job::Shell | Job::Sftp => vec![shell, "-l".into()],
    };
    Ok(ProcessSpec {
        argv,
        env: environment(login, defaults),
        workdir: Some(workdir(login, defaults)),
        user: Some(login.account.clone()),
        terminal: login.terminal,
        stdin: true,
        timeout: None,
    })
}

/// The account of an image's service user often has no usable shell, and its owner still wants in.
fn shell(login: &Login) -> &str {
    let shell = &login.user.shell;
    if Path::new(shell).exists() && !shell.ends_with("/nologin") && !shell.ends_with("/false") {
        shell
    } else {
        "/bin/sh"
    }
}

fn workdir(login: &Login, defaults: &Defaults) -> String {
    let home = Some(login.user.home.clone()).filter(|home| Path::new(home).is_dir());
    let sandboxes = defaults.workdir.clone();
    // `scp` sends `~/x` as `x`.
    if matches!(login.job, Job::Sftp) { home.or(sandboxes) } else { sandboxes.or(home) }.unwrap_or("/".into())
}

/// On top of the sandbox's.
fn environment(login: &Login, defaults: &Defaults) -> Vec<(String, String)> {
    let name = login.user.name.clone().unwrap_or(login.user.uid.to_string());
    let mut env = vec![
        ("USER", name.as_str()),
        ("LOGNAME", &name),
        ("SHELL", shell(login)),
        ("SSH_CONNECTION", "127.0.0.1 0 127.0.0.1 22"),
        ("SSH_CLIENT", "127.0.0.1 0 22"),
    ];
    if let Some((_, path)) = defaults.env.iter().chain(&login.env).rfind(|(name, _)| name == "PATH") {
        env.push(("BERTH_PATH", path));
        install_path_script();
    }
    env.into_iter().map(|(name, value)| (name.into(), value.into())).chain(login.env.clone()).collect()
}

fn install_path_script() {
    // It comes first, so that the image's own scripts add to that PATH.
    let path = format!("{PROFILE_FOLDER}/00-berth-path.sh");
    if Path::new(PROFILE_FOLDER).is_dir()
        && !Path::new(&path).exists()
        && let Err(error) = put(&path, 0o644, RESTORE_PATH)
    {
        warn!(%error, "cannot write {path}, so a login shell may lose the sandbox's PATH");
    }
}
