//! The production confinement, applied to a child: this test program, run again for one test.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use berth_vmm::Share;
use berth_vmm::confine::{self, Profile};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// In the parent this runs the child and returns `None`; in the child it returns a folder with `share/file` and `secret`.
fn child(test: &str) -> Option<String> {
    if let Ok(folder) = std::env::var("CONFINED_FOLDER") {
        return Some(folder);
    }
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("share")).unwrap();
    ["share/file", "secret"].iter().for_each(|name| fs::write(folder.path().join(name), "text").unwrap());
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", test])
        .env("CONFINED_FOLDER", folder.path())
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    None
}

fn share_of(source: &Path, read_only: bool) -> Share {
    Share {
        source: source.into(),
        target: "/share".into(),
        read_only,
        guest_uid: 0,
        guest_gid: 0,
        has_true_owners: false,
    }
}

fn assert_no_socket_and_no_program() {
    assert!(std::os::unix::net::UnixDatagram::unbound().is_err() && std::net::UdpSocket::bind("127.0.0.1:0").is_err());
    assert!(Command::new("/bin/true").status().is_err());
    assert!(nix::unistd::execv(c"/bin/false", &[c"false"]).is_err());
    assert!(std::thread::spawn(|| ()).join().is_ok());
}

#[test]
fn the_vmm_opens_nothing() {
    let Some(folder) = child("the_vmm_opens_nothing") else { return };
    confine::apply(Profile::Vmm).unwrap();
    assert!(File::open(format!("{folder}/secret")).is_err());
    assert_no_socket_and_no_program();
}

#[test]
fn the_file_server_opens_only_its_share() {
    let Some(folder) = child("the_file_server_opens_only_its_share") else { return };
    let share = Path::new(&folder).join("share");
    assert!(confine::landlock_version().is_some(), "this test needs a kernel with Landlock");
    confine::apply(Profile::FileServer(&[share_of(&share, true)])).unwrap();
    assert!(File::open(share.join("file")).is_ok());
    assert!(File::open(share.join("../secret")).is_err());
    assert!(File::create(share.join("file")).is_err());
    assert_no_socket_and_no_program();
}

/// Makes this thread's kernel answer as one without Landlock does.
fn hide_landlock() {
    let calls = [(libc::SYS_landlock_create_ruleset, Vec::new())].into();
    let missing = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, missing, std::env::consts::ARCH.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn without_landlock_no_folder_is_served_writable_and_the_vmm_still_opens_nothing() {
    let Some(folder) = child("without_landlock_no_folder_is_served_writable_and_the_vmm_still_opens_nothing") else {
        return;
    };
    hide_landlock();
    let refusal = confine::apply(Profile::FileServer(&[share_of(folder.as_ref(), false)])).unwrap_err();
    assert!(refusal.to_string().contains("no Landlock"), "{refusal}");
    confine::apply(Profile::Vmm).unwrap();
    assert!(File::open(format!("{folder}/secret")).is_err());
    assert_no_socket_and_no_program();
}
