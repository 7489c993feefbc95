//! `run`, `create` and `exec`.

use anyhow::{Result, bail};
use berth_client::image::{Config, Image, Source};
use berth_client::{
    Client, Error, Exec, Name, OnDisconnect, Options, ProcessId, ProcessSpec, ProcessState, Pull, Sandbox, Status,
    resolve_engine,
};

use crate::attach::{self, Role};
use crate::images::Bars;
use crate::listing::outcome;
use crate::options::{CreateArgs, ExecArgs, RunArgs, split_command};
use crate::output::{notice, say};

use crate::signals::Signals;

fn prepare(client: &Client, options: &Options, source: &Source, pull: Pull) -> Result<Image> {
    let image = client.image_for(options, source, pull, &Bars::default())?;
    if let (_, Some(why)) = resolve_engine(client.host(), options.engine)? {
        notice(format_args!("using the emulated engine, which is slower and no security boundary, because {why}"));
    }
    Ok(image)
}

pub async fn create(client: &Client, arguments: Box<CreateArgs>) -> Result<()> {
    let pull = arguments.shape.pull();
    let options = arguments.shape.options(client, arguments.name)?;
    let image = prepare(client, &options, &arguments.image, pull)?;
    say(client.create(&image, options).await?.name())
}

/// As in Docker, another entrypoint also sets aside the image's command.
fn main_command(config: &Config, entrypoint: Option<String>, command: Vec<String>) -> Vec<String> {
    match entrypoint {
        Some(program) if program.is_empty() => command,
        Some(program) => [vec![program], command].concat(),
        None if command.is_empty() => config.entrypoint.iter().chain(&config.cmd).flatten().cloned().collect(),
        None => config.entrypoint.iter().flatten().cloned().chain(command).collect(),
    }
}

pub async fn run(client: &Client, arguments: Box<RunArgs>) -> Result<u8> {
    let RunArgs { name, rm, entrypoint, init, attachment, shape, words } = *arguments;
    let (source, command) = split_command(&words);
    let auto_remove = rm || (name.is_none() && !attachment.detach);
    let pull = shape.pull();
    let mut options = Options { auto_remove, init, ..shape.options(client, name)? };
    let image = prepare(client, &options, &source.parse()?, pull)?;
    let argv = main_command(&image.record.config, entrypoint, command);
    if argv.is_empty() {
        bail!("the image has no command of its own; give one after its name");
    }
    options.main = Some(attachment.spec(argv));
    if attachment.detach {
        say(client.create(&image, options).await?.name())?;
        return Ok(0);
    }
    let default = if auto_remove { OnDisconnect::Kill } else { OnDisconnect::Keep };
    let has_deadline = options.expiry.ttl.is_some();
    let earlier_expiry = options.name.as_ref().map(|name| client.home().expiry_of(name)).transpose()?.flatten();
    let (sandbox, process) = client.run(&image, options, attachment.on_disconnect.unwrap_or(default)).await?;
    let signals = Signals::catch(sandbox.name())?;
    let status =
        attach::follow(&sandbox, process, Role::Controls { signals: &signals, input: attachment.interactive }).await?;
    if status.is_some() {
        // Nothing is lost if one that is removed is still on its way out.
        let sandbox = if auto_remove { sandbox } else { sandbox.after_rename()? };
        sandbox.ended().await?;
        sandbox.check_stopped_cleanly()?;
        if (has_deadline || status != Some(0))
            && let Err(error) = tell_of_deadline(client, sandbox.name(), earlier_expiry).await
        {
            notice(format_args!("cannot tell why the sandbox has stopped: {error}"));
        }
    }
    Ok(status.unwrap_or(0))
}

/// A process that its sandbox's deadline has ended shows only a signal. `earlier` is the word that an older sandbox of
/// that name has left.
async fn tell_of_deadline(client: &Client, name: &Name, earlier: Option<String>) -> Result<()> {
    let why = match client.info(name).await {
        Ok(info) => info.reason.map(|reason| format!("because {reason}")),
        Err(Error::NoSuchSandbox(_)) => client.home().expiry_of(name)?.filter(|word| Some(word) != earlier.as_ref()),
        Err(error) => return Err(error.into()),
    };
    if let Some(why) = why.filter(|why| why.ends_with(Status::TOO_LATE)) {
        notice(format_args!("sandbox {name} has stopped {why}"));
    }
    Ok(())
}

/// How `exec` gets at its sandbox. Waking one takes most of berth, so a program that never does is much smaller.
pub trait Reach {
    async fn reach<T>(
        &self,
        client: &Client,
        name: &Name,
        work: impl AsyncFn(&Sandbox) -> berth_client::Result<T>,
    ) -> berth_client::Result<(Sandbox, T)>;
}

pub struct Waking;
pub struct Running;

impl Reach for Waking {
    async fn reach<T>(
        &self,
        client: &Client,
        name: &Name,
        work: impl AsyncFn(&Sandbox) -> berth_client::Result<T>,
    ) -> berth_client::Result<(Sandbox, T)> {
        client.awake(name, work).await
    }
}

impl Reach for Running {
    async fn reach<T>(
        &self,
        client: &Client,
        name: &Name,
        work: impl AsyncFn(&Sandbox) -> berth_client::Result<T>,
    ) -> berth_client::Result<(Sandbox, T)> {
        let sandbox = client.open(name)?;
        work(&sandbox).await.map(|done| (sandbox, done))
    }
}

pub async fn exec(client: &Client, way: impl Reach, arguments: ExecArgs) -> Result<u8> {
    let ExecArgs { id, replace, attachment, context, words } = arguments;
    let (name, argv) = split_command(&words);
    if argv.is_empty() {
        bail!("there is no command to run; give one after the sandbox's name");
    }
    let name: Name = name.parse()?;
    let spec = ProcessSpec {
        env: context.variables()?,
        workdir: context.workdir,
        user: context.user,
        ..attachment.spec(argv)
    };
    let exec = Exec { id, spec, on_disconnect: attachment.on_disconnect.unwrap_or(OnDisconnect::Keep) };
    if let Some(id) = exec.id.as_ref().filter(|_| replace) {
        way.reach(client, &name, async |sandbox| sandbox.retire(id).await).await?;
    }
    if attachment.detach {
        say(way.reach(client, &name, async |sandbox| detach(sandbox, exec.clone()).await).await?.1)?;
        return Ok(0);
    }
    // From before the process exists, so that no signal falls between its start and our hearing of it.
    let signals = Signals::catch(&name)?;
    let (sandbox, process) = way.reach(client, &name, async |sandbox| sandbox.spawn(exec.clone()).await).await?;
    let role = Role::Controls { signals: &signals, input: attachment.interactive };
    Ok(attach::follow(&sandbox, process, role).await?.unwrap_or(0))
}

/// Says so if the id is that of a process which has ended, since nothing else would show it.
async fn detach(sandbox: &Sandbox, exec: Exec) -> berth_client::Result<ProcessId> {
    let earlier = match &exec.id {
        Some(id) => sandbox.process(id).await?,
        None => None,
    };
    let id = sandbox.spawn_detached(exec).await?;
    if let Some(earlier) = earlier.filter(|earlier| earlier.state != ProcessState::Running) {
        let how = outcome(&earlier);
        notice(format_args!("process {id} has already ended ({how}), so nothing was started; --replace runs it again"));
    }
    Ok(id)
}
