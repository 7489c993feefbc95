//! The production confinement, applied to a child: this test program, run again for one test.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use berth_vmm::confine::{self, Profile};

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
    // What a kernel without Landlock leaves open, `berth doctor` reports.
    let (share, landlock) = (Path::new(&folder).join("share"), confine::landlock_version().is_some());
    confine::apply(Profile::FileServer { folder: &share, read_only: true }).unwrap();
    assert!(File::open(share.join("file")).is_ok());
    assert_eq!(
        [File::open(share.join("../secret")).is_err(), File::create(share.join("file")).is_err()],
        [landlock; 2]
    );
    assert_no_socket_and_no_program();
}
