//! `run`, `create` and `exec`.

use anyhow::{Result, bail};
use berth::image::{Image, Source};
use berth::{Berth, Exec, OnDisconnect, Options, ProcessSpec};

use super::attach::{self, Role};
use super::images::Bars;
use super::options::{CreateArgs, ExecArgs, RunArgs, split_command};
use super::{notice, say};

/// What can fail quickly is tried before a pull.
fn prepare(berth: &Berth, options: &Options, source: &Source) -> Result<Image> {
    let (_, fallback) = options.engine.resolve()?;
    berth::kernel::find(berth.settings(), options.kernel.as_deref())?;
    let image = berth.images().get(source, &Bars::default())?;
    if let Some(why) = fallback {
        notice(format_args!("using the emulated engine, which is slower and no security boundary, because {why}"));
    }
    Ok(image)
}

pub async fn create(berth: &Berth, arguments: Box<CreateArgs>) -> Result<()> {
    let options = arguments.shape.options(berth, arguments.name)?;
    let image = prepare(berth, &options, &arguments.image)?;
    say(berth.create(&image, options).await?.name())
}

pub async fn run(berth: &Berth, arguments: Box<RunArgs>) -> Result<u8> {
    let RunArgs { name, rm, entrypoint, attachment, shape, words } = *arguments;
    let (source, command) = split_command(&words);
    let auto_remove = rm || (name.is_none() && !attachment.detach);
    let mut options = Options { auto_remove, ..shape.options(berth, name)? };
    let image = prepare(berth, &options, &source.parse()?)?;
    // As in Docker, another entrypoint also sets aside the image's command.
    let config = image.record.config.clone();
    let (entrypoint, default) = match entrypoint {
        Some(program) => (Vec::from_iter((!program.is_empty()).then_some(program)), Vec::new()),
        None => (config.entrypoint.unwrap_or_default(), config.cmd.unwrap_or_default()),
    };
    let argv = [entrypoint, if command.is_empty() { default } else { command }].concat();
    if argv.is_empty() {
        bail!("the image has no command of its own; give one after its name");
    }
    options.main = Some(attachment.spec(argv));
    if attachment.detach {
        return say(berth.create(&image, options).await?.name()).map(|()| 0);
    }
    let on_disconnect =
        attachment.on_disconnect.unwrap_or(if auto_remove { OnDisconnect::Kill } else { OnDisconnect::Keep });
    let (sandbox, process) = berth.run(&image, options, on_disconnect).await?;
    let status = attach::follow(&sandbox, process, Role::Controls { input: attachment.interactive }).await?;
    if status.is_some() {
        sandbox.ended().await?;
    }
    Ok(status.unwrap_or(0))
}

pub async fn exec(berth: &Berth, ExecArgs { id, attachment, context, words }: ExecArgs) -> Result<u8> {
    let (name, argv) = split_command(&words);
    if argv.is_empty() {
        bail!("there is no command to run; give one after the sandbox's name");
    }
    let sandbox = berth.open(&name.parse()?)?;
    let spec = ProcessSpec {
        env: context.variables()?,
        workdir: context.workdir,
        user: context.user,
        ..attachment.spec(argv)
    };
    let exec = Exec { id, spec, on_disconnect: attachment.on_disconnect.unwrap_or_default() };
    if attachment.detach {
        return say(sandbox.spawn_detached(exec).await?).map(|()| 0);
    }
    // From before the process exists, so that no signal falls between its start and our hearing of it.
    let signals = attach::Signals::catch(&sandbox)?;
    let process = sandbox.spawn(exec).await?;
    Ok(attach::follow_with(signals, process, Role::Controls { input: attachment.interactive }).await?.unwrap_or(0))
}
