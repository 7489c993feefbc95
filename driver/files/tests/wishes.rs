//! When the server asks the device to pass closes on.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use berth_files::wire::{Envelope, Wish};
use berth_files::{Limits, Server, Share};
use polyfuse_kernel::*;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const SHARE: u64 = 16;

/// Returns the reply's body, and the wish that came before it.
fn ask(mut device: &UnixStream, opcode: u32, nodeid: u64, body: &[u8]) -> (Vec<u8>, Option<Wish>) {
    let request = [fuse_in_header { opcode, nodeid, ..Default::default() }.as_bytes(), body].concat();
    let envelope = Envelope { ticket: 1, length: request.len() as u32, room: 4096 };
    device.write_all(&[envelope.as_bytes(), &request].concat()).unwrap();
    let (mut envelope, mut wish) = (Envelope::new_zeroed(), None);
    while envelope.ticket != 1 {
        device.read_exact(envelope.as_mut_bytes()).unwrap();
        wish = wish.or(Wish::of(envelope));
    }
    let mut reply = vec![0; envelope.length as usize];
    device.read_exact(&mut reply).unwrap();
    let (header, body) = fuse_out_header::read_from_prefix(&reply).unwrap();
    assert_eq!(header.error, 0);
    (body.into(), wish)
}

#[test]
fn closes_are_awaited_while_a_program_is_open_for_writing() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().canonicalize().unwrap();
    let share =
        Share { source, target: "/share".into(), read_only: false, guest_uid: 0, guest_gid: 0, has_true_owners: false };
    let (device, far) = UnixStream::pair().unwrap();
    let limits = Limits { descriptors: 1024, nodes: 16, watches: 4 };
    std::thread::spawn(move || Server::new(&[share], limits).unwrap().serve(&far).unwrap());
    let flags = libc::O_WRONLY as u32;

    let create = fuse_create_in { flags, mode: 0o644, ..Default::default() };
    let (created, wish) = ask(&device, FUSE_CREATE, SHARE, &[create.as_bytes(), b"tool\0"].concat());
    assert_eq!(wish, None);
    let (entry, opened) = fuse_entry_out::read_from_prefix(&created).unwrap();
    let chmod = fuse_setattr_in { valid: FATTR_MODE, mode: 0o755, ..Default::default() };
    assert_eq!(ask(&device, FUSE_SETATTR, entry.nodeid, chmod.as_bytes()).1, Some(Wish::AwaitedCloses));
    let release = fuse_release_in { fh: fuse_open_out::read_from_bytes(opened).unwrap().fh, ..Default::default() };
    assert_eq!(ask(&device, FUSE_RELEASE, entry.nodeid, release.as_bytes()).1, Some(Wish::QuickCloses));

    let open = fuse_open_in { flags, unused: 0 };
    assert_eq!(ask(&device, FUSE_OPEN, entry.nodeid, open.as_bytes()).1, Some(Wish::AwaitedCloses));
}
