//! Settles what a new sandbox is made of, from its image and its options.

use std::time::SystemTime;

use berth_image::{Config, Image};
use berth_model::{Options, Owner, Result, Spec, text};
use berth_protocol::accounts;
use berth_store::random;

const MIB: u64 = 1 << 20;

/// Whether a sandbox can be made of these on this host.
pub fn check_options(options: &Options) -> Result {
    options.check(nix::sys::sysinfo::sysinfo()?.ram_total())
}

pub fn new_id() -> String {
    random::hex::<8>()
}

pub fn now() -> String {
    text::timestamp(SystemTime::now())
}

pub fn new_spec(image: &Image, mut options: Options) -> Result<Spec> {
    merge_image_config(&mut options, image.record.config.clone());
    options.kernel = options.kernel.map(std::path::absolute).transpose()?;
    options.memory = options.memory / MIB * MIB;
    options.disk = options.disk / MIB * MIB;
    check_options(&options)?;
    let [passwd, groups] = &image.record.accounts;
    let owner = match accounts::find(options.user.as_deref().unwrap_or(""), passwd, groups) {
        Ok(user) => Owner { uid: user.uid, gid: user.gid },
        // The agent has the last word on an unknown user.
        Err(_) => Owner::default(),
    };
    let id = new_id();
    let name = match options.name.take() {
        Some(name) => name,
        None => format!("berth-{}", &id[..8]).parse()?,
    };
    Ok(Spec {
        id,
        name,
        created_at: now(),
        image: image.record.name.clone(),
        image_disk: image.record.disk.to_string(),
        host_seed: random::bytes(),
        owner,
        options,
    })
}

fn merge_image_config(options: &mut Options, config: Config) {
    let pairs = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
    options.env.splice(0..0, pairs.map(|(name, value)| (name.into(), value.into())));
    options.workdir = options.workdir.take().or(config.working_dir).filter(|path| !path.is_empty());
    options.user = options.user.take().or(config.user).filter(|user| !user.is_empty());
    // With a stop signal that is none, the image gets the default one.
    if options.stop_signal.is_none()
        && let Some(Ok(signal)) = config.stop_signal.as_deref().map(text::signal)
    {
        options.stop_signal = Some(signal);
    }
}
