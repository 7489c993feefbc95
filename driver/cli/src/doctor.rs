//! Checks the host, and gives the fix for each thing that it lacks.

use std::path::Path;

use anyhow::Result;
use berth_client::{Abilities, Client, EngineChoice, image, kernel, text};
use indicatif::HumanBytes;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};

use crate::output::{FAILED, say};

/// Enough for every channel that a keeper allows.
const WANTED_DESCRIPTORS: u64 = 9280;
const WANTED_SPACE: u64 = 2 << 30;

enum Finding {
    Good(String),
    /// With its remedy.
    Lacking(String),
}

/// Whether a sandbox can run without it.
#[derive(PartialEq, Eq)]
enum Importance {
    Required,
    Optional,
}

pub fn run(client: &Client) -> Result<u8> {
    use Importance::{Optional, Required};
    let settings = client.settings();
    let abilities = client.host().abilities();
    let kvm = kvm(client);
    let emulating = match settings.engine {
        EngineChoice::Auto => matches!(kvm, Finding::Lacking(_)),
        chosen => chosen == EngineChoice::Emulated,
    };
    let mut checks = vec![
        ("KVM", if emulating { Optional } else { Required }, kvm),
        (
            "QEMU",
            if emulating { Required } else { Optional },
            program(abilities.emulator, "install qemu-system-x86 for the emulated engine"),
        ),
        ("kernel", Required, guest_kernel(client)),
        ("mke2fs", Required, mke2fs()),
        ("seccomp", Required, seccomp(abilities)),
        ("Landlock", Optional, landlock(abilities)),
        ("busybox", Optional, busybox(client)),
        ("ssh", Optional, program("ssh", "install openssh-client for `berth ssh`")),
        ("descriptors", Optional, descriptors()?),
        ("home", Required, home(client)),
        ("disk", Optional, space(&settings.home)),
    ];
    if emulating {
        checks.push((
            "engine",
            Optional,
            Finding::Lacking("emulated, which is slower and no security boundary".into()),
        ));
    }
    let mut status = 0;
    for (name, importance, finding) in checks {
        let (verdict, text) = match finding {
            Finding::Good(text) => ("ok", text),
            Finding::Lacking(text) if importance == Optional => ("warn", text),
            Finding::Lacking(text) => {
                status = FAILED;
                ("FAIL", text)
            }
        };
        say(format_args!("{verdict:4}  {name:11}  {}", text::plain(&text)))?;
    }
    Ok(status)
}

fn judge(good: bool, finding: String, remedy: &str) -> Finding {
    if good { Finding::Good(finding) } else { Finding::Lacking(format!("{finding}; {remedy}")) }
}

fn found(path: &Path) -> Finding {
    Finding::Good(path.display().to_string())
}

fn kvm(client: &Client) -> Finding {
    match client.host().kvm() {
        Ok(()) => Finding::Good("usable".into()),
        Err(why) => Finding::Lacking(format!("{why}; {}", why.remedy)),
    }
}

fn program(name: &str, remedy: &str) -> Finding {
    let search_path = std::env::var_os("PATH").unwrap_or("".into());
    let folders = std::env::split_paths(&search_path).chain(["/usr/sbin".into(), "/sbin".into()]);
    match folders.map(|folder| folder.join(name)).find(|path| path.is_file()) {
        Some(path) => found(&path),
        None => Finding::Lacking(format!("{name} is missing; {remedy}")),
    }
}

fn mke2fs() -> Finding {
    match berth_client::packaged_mke2fs() {
        Some(folder) => found(&folder.join("mke2fs")),
        None => program("mke2fs", "install e2fsprogs"),
    }
}

fn guest_kernel(client: &Client) -> Finding {
    match kernel::find(client.settings(), client.host(), None) {
        Ok(path) if path == kernel::released(client.settings()) => {
            Finding::Good(format!("{}, an older one; for containers in a guest, run `berth setup`", path.display()))
        }
        Ok(path) => found(&path),
        Err(error) => Finding::Lacking(error.to_string()),
    }
}

fn seccomp(abilities: Abilities) -> Finding {
    let remedy = "they are missing; use a kernel with CONFIG_SECCOMP_FILTER";
    judge(abilities.seccomp, "filters, with no_new_privs".into(), remedy)
}

fn home(client: &Client) -> Finding {
    match client.home().check() {
        Ok(()) => found(&client.settings().home),
        Err(error) => Finding::Lacking(error.to_string()),
    }
}

fn landlock(abilities: Abilities) -> Finding {
    if let Some(flaw) = abilities.flaw_of_shares() {
        return Finding::Lacking(flaw.into());
    }
    match abilities.landlock_version {
        Some(version) => Finding::Good(format!("version {version}")),
        None => Finding::Lacking(
            "missing, so folders can be shared only read-only; add landlock to the kernel's lsm= list".into(),
        ),
    }
}

fn busybox(client: &Client) -> Finding {
    match image::find_busybox(&client.image_options().busybox) {
        Some(path) => found(&path),
        None => Finding::Lacking(image::Error::NoBusybox.to_string()),
    }
}

fn descriptors() -> Result<Finding> {
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let remedy = "fewer channels fit; raise nofile in /etc/security/limits.conf";
    Ok(judge(limit >= WANTED_DESCRIPTORS, format!("hard limit {limit}"), remedy))
}

fn space(home: &Path) -> Finding {
    let existing = home.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("/"));
    let disk = match access(existing, AccessFlags::W_OK).and_then(|()| statvfs(existing)) {
        Ok(disk) => disk,
        Err(error) => {
            return Finding::Lacking(format!("{}: {error}; set BERTH_HOME to a folder of yours", existing.display()));
        }
    };
    let free = disk.blocks_available() * disk.fragment_size();
    let finding = format!("{} free for {}", HumanBytes(free), home.display());
    judge(free >= WANTED_SPACE, finding, "run `berth prune -a`, or move BERTH_HOME")
}
