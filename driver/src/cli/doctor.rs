//! Checks the host, and gives the fix for each thing that it lacks.

use std::path::Path;

use anyhow::Result;
use berth::{Berth, EngineChoice};
use berth_vmm::{confine, host};
use indicatif::HumanBytes;
use nix::sys::resource::{Resource, getrlimit};

use super::{FAILED, say};

/// Enough for every channel that a keeper allows.
const WANTED_DESCRIPTORS: u64 = 9280;
const WANTED_SPACE: u64 = 2 << 30;

fn program(name: &str, remedy: &str) -> Result<String, String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders
        .find(|folder| folder.join(name).is_file())
        .map(|folder| folder.join(name).display().to_string())
        .ok_or(format!("{name} is missing; {remedy}"))
}

fn judge(good: bool, finding: String, remedy: &str) -> Result<String, String> {
    if good { Ok(finding) } else { Err(format!("{finding}; {remedy}")) }
}

fn space(home: &Path) -> Result<String, String> {
    let existing = home.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("/"));
    nix::unistd::access(existing, nix::unistd::AccessFlags::W_OK)
        .map_err(|error| format!("{}: {error}; set BERTH_HOME to a folder of yours", existing.display()))?;
    let free = nix::sys::statvfs::statvfs(existing).map_or(0, |disk| disk.blocks_available() * disk.fragment_size());
    judge(
        free >= WANTED_SPACE,
        format!("{} free for {}", HumanBytes(free), home.display()),
        "run `berth prune -a`, or move BERTH_HOME",
    )
}

pub fn run(berth: &Berth) -> Result<u8> {
    let settings = berth.settings();
    let kvm = host::kvm().map(|()| "usable".into()).map_err(|why| format!("{why}; {}", why.remedy()));
    let emulating =
        settings.engine == EngineChoice::Emulated || (settings.engine == EngineChoice::Auto && kvm.is_err());
    let shown = |path: std::path::PathBuf| path.display().to_string();
    let busybox = berth::image::find_busybox(&berth.image_options().busybox).map(shown);
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE)?.1;
    let landlock = confine::landlock_version().map(|version| format!("version {version}"));
    // Each with whether no sandbox can run without it.
    let checks = [
        ("KVM", !emulating, kvm),
        ("QEMU", emulating, program(host::QEMU, "install qemu-system-x86 for the emulated engine")),
        ("kernel", true, berth::kernel::find(settings, None).map(shown).map_err(|error| error.to_string())),
        ("mke2fs", true, program("mke2fs", "install e2fsprogs")),
        (
            "seccomp",
            true,
            judge(
                confine::has_seccomp(),
                "filters, with no_new_privs".into(),
                "they are missing; use a kernel with CONFIG_SECCOMP_FILTER",
            ),
        ),
        (
            "Landlock",
            false,
            landlock.ok_or(
                "missing, so folders can be shared only read-only; add landlock to the kernel's lsm= list".into(),
            ),
        ),
        ("busybox", false, busybox.ok_or(berth::image::Error::NoBusybox.to_string())),
        ("ssh", false, program("ssh", "install openssh-client for `berth ssh`")),
        (
            "descriptors",
            false,
            judge(
                descriptors >= WANTED_DESCRIPTORS,
                format!("hard limit {descriptors}"),
                "fewer channels fit; raise nofile in /etc/security/limits.conf",
            ),
        ),
        ("disk", false, space(&settings.home)),
    ];
    let mut status = 0;
    for (name, needed, outcome) in checks {
        let (verdict, text) =
            outcome.map_or_else(|text| (if needed { "FAIL" } else { "warn" }, text), |text| ("ok", text));
        status = if verdict == "FAIL" { FAILED } else { status };
        say(format_args!("{verdict:4}  {name:11}  {}", berth::text::plain(&text)))?;
    }
    Ok(status)
}
