//! Turns a copy job into the helper that does it.

use std::path::Path;

use berth_protocol::{Code, CopyJob, FileAction, FileJob, Refusal};

use crate::accounts;
use crate::agent::Agent;
use crate::children::{Command, Role};
use crate::helper::HELPER;

pub fn command(agent: &Agent, job: CopyJob) -> Result<Command, Refusal> {
    let stdin = job.takes_input();
    let role = if job.freezes() { Role::Exporter } else { Role::Helper };
    let compare = |verb: &str, left_out: Vec<String>| {
        let views = agent.disk.descriptors().map(|fd| fd.to_string());
        let stores = agent.stores.folders().map(String::from);
        [verb.to_owned()].into_iter().chain(views).chain(left_out).chain(stores).map(Into::into).collect()
    };
    let user = match &job {
        CopyJob::File(job) => job.user.clone().unwrap_or_else(|| agent.children.defaults.lock().user.clone()),
        _ => "0".into(),
    };
    let arguments: Vec<Vec<u8>> = match job {
        CopyJob::Pack { source } => vec!["pack".into(), source],
        CopyJob::Unpack { destination } => vec!["unpack".into(), destination],
        CopyJob::UnpackAs { destination, owner } => vec!["unpack".into(), destination, owner.into()],
        CopyJob::Extract { destination, owner } => {
            ["extract".into(), destination].into_iter().chain(owner.map(Into::into)).collect()
        }
        CopyJob::Layer { left_out } => compare("layer", left_out),
        CopyJob::Diff { left_out } => compare("diff", left_out),
        CopyJob::File(job) => vec!["file".into(), file_argument(agent, job)?.into()],
    };
    Ok(Command {
        program: HELPER.into(),
        argv: [vec!["berth-copy".into()], arguments].concat(),
        env: Vec::new(),
        workdir: "/".into(),
        user: accounts::find_or_refuse(&user)?,
        terminal: None,
        stdin,
        role,
    })
}

/// The job with whole paths, so that it does not need the working folder to exist.
fn file_argument(agent: &Agent, mut job: FileJob) -> Result<String, Refusal> {
    let workdir = agent.children.defaults.lock().workdir.clone().unwrap_or("/".into());
    let whole = |path: &str| Path::new(&workdir).join(path).display().to_string();
    job.path = whole(&job.path);
    if let FileAction::Move { to } = &mut job.action {
        *to = whole(to);
    }
    postcard::to_stdvec(&job).map(hex::encode).map_err(|error| Refusal::new(Code::GuestFailed, error))
}
