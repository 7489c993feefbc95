//! Settles what a new sandbox is made of, from its image and its options.

use std::time::SystemTime;

use berth_image::{Config, Configuration, Image};
use berth_model::{ImageDefaults, Options, Owner, Result, Spec, at, text};
use berth_protocol::accounts;
use berth_store::{ImageDisk, random};
use tracing::warn;

const MIB: u64 = 1 << 20;

/// Whether a sandbox can be made of these on this host.
pub fn check_options(options: &Options) -> Result {
    options.check(host_memory()?)
}

pub fn host_memory() -> Result<u64> {
    Ok(nix::sys::sysinfo::sysinfo()?.ram_total())
}

pub fn new_id() -> String {
    random::hex::<8>()
}

pub fn now() -> String {
    text::timestamp(SystemTime::now())
}

pub fn new_spec(image: &Image, configuration: &Configuration, mut options: Options) -> Result<Spec> {
    let id = new_id();
    let name = match options.name.take() {
        Some(name) => name,
        None => format!("berth-{}", &id[..8]).parse()?,
    };
    // Links are followed now and never again, since a guest may later make some.
    for volume in &mut options.volumes {
        volume.host = volume.host.canonicalize().map_err(at(&volume.host))?;
    }
    let defaults = image_defaults(image.record.config.clone());
    options.check_new_secrets()?;
    options.drop_secret_variables();
    let options = settle(options, &defaults)?;
    Ok(Spec {
        created_at: now(),
        image: image.record.name.clone(),
        image_disk: image.record.disk.to_string(),
        host_seed: random::bytes(),
        owner: owner(image, &options),
        image_defaults: Some(defaults),
        image_config: Some(serde_json::to_string(configuration).map_err(std::io::Error::from)?),
        is_image_layered: ImageDisk::paths(&image.disk).len() > 1,
        ..Spec::new(id, name, options)
    })
}

/// `image` is the sandbox's, if the store still has that. `change` gets the options without the image's variables.
pub fn changed_spec(spec: Spec, image: Option<&Image>, change: impl FnOnce(Options) -> Options) -> Result<Spec> {
    let mut present = spec.options;
    let stored = spec.image_defaults.or_else(|| image.map(|image| image_defaults(image.record.config.clone())));
    let defaults = match stored {
        Some(defaults) if present.env.starts_with(&defaults.env) => defaults,
        // What came from the image cannot be told from the rest, so all of it stays.
        _ => ImageDefaults {
            env: present.env.clone(),
            workdir: present.workdir.clone(),
            user: present.user.clone(),
            stop_signal: present.stop_signal,
        },
    };
    present.env.drain(..defaults.env.len());
    let options = settle(Options { disk: present.disk, ..change(present) }, &defaults)?;
    let owner = image.map_or(spec.owner, |image| owner(image, &options));
    Ok(Spec { owner, options, image_defaults: Some(defaults), ..spec })
}

fn settle(mut options: Options, defaults: &ImageDefaults) -> Result<Options> {
    defaults.merge_into(&mut options);
    options.kernel = options.kernel.map(std::path::absolute).transpose()?;
    options.memory = options.memory / MIB * MIB;
    options.disk = options.disk / MIB * MIB;
    check_options(&options)?;
    Ok(options)
}

fn owner(image: &Image, options: &Options) -> Owner {
    if options.pod.is_some() {
        return Owner::default();
    }
    let [passwd, groups] = &image.record.accounts;
    match accounts::find(options.user.as_deref().unwrap_or(""), passwd, groups) {
        Ok(user) => Owner { uid: user.uid, gid: user.gid },
        // The agent has the last word on an unknown user.
        Err(_) => Owner::default(),
    }
}

fn image_defaults(config: Config) -> ImageDefaults {
    let pairs = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
    let stop_signal = config.stop_signal.as_deref().filter(|name| !name.is_empty()).and_then(|name| {
        text::signal(name).inspect_err(|_| warn!("the image's stop signal {name:?} is none, so TERM is used")).ok()
    });
    ImageDefaults {
        env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
        workdir: config.working_dir,
        user: config.user,
        stop_signal,
    }
}
