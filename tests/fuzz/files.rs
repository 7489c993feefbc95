//! A hostile guest's requests to the file server, unconfined, mixed with changes on the host.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;

use berth_files::{Limits, Server, Share};

/// One step: an opcode, a node, a thread, the number of words, two names, and then the words.
pub const STEP: usize = 30;
const NAMES: [&str; 12] = ["a", "b", "d", "out", "up", "..", ".", "", "../secret", "secret", "user.x", "0"];
const FALLOCATE: u8 = 43;
const SYNCFS: u8 = 50;
const GETATTR: u8 = 3;
const ON_HOST: u8 = 60;
const LAST_TICKET: u64 = 2;

/// Whatever is asked, the server lives, and nothing changes outside the writable share or in the read-only one.
pub fn requests(input: &[u8]) {
    let outside = tempfile::tempdir().unwrap();
    let shares = [make_share(&outside.path().join("rw"), false), make_share(&outside.path().join("ro"), true)];
    fs::write(outside.path().join("secret"), "private").unwrap();
    let untouchable = || {
        ["", "secret", "ro", "ro/a", "ro/d"].map(|name| {
            let found = outside.path().join(name).symlink_metadata().unwrap();
            (found.ino(), found.mode(), found.nlink(), found.len(), found.ctime(), found.ctime_nsec(), found.mtime())
        })
    };
    let before = untouchable();
    let (mut device, far) = UnixStream::pair().unwrap();
    let limits = Limits { descriptors: 64, nodes: 12, watches: 4 };
    std::thread::scope(|scope| {
        let shares = &shares;
        scope.spawn(move || Server::new(shares, limits).unwrap().serve(&far).unwrap());
        for step in input.as_chunks::<STEP>().0.iter().take(64) {
            match step[0] {
                ON_HOST.. => change_on_host(&shares[0].source, step),
                // These would take the machine's disk, or its time.
                FALLOCATE | SYNCFS => {}
                _ => ask(&mut device, step),
            }
        }
        device.shutdown(std::net::Shutdown::Write).unwrap();
        std::io::copy(&mut device, &mut std::io::sink()).unwrap();
    });
    assert_eq!(untouchable(), before);
}

fn make_share(source: &Path, read_only: bool) -> Share {
    fs::create_dir_all(source.join("d")).unwrap();
    fs::write(source.join("a"), "text").unwrap();
    symlink("../secret", source.join("out")).and(symlink("..", source.join("up"))).unwrap();
    Share {
        source: source.into(),
        target: source.into(),
        read_only,
        guest_uid: 0,
        guest_gid: 0,
        has_true_owners: false,
    }
}

fn change_on_host(share: &Path, step: &[u8; STEP]) {
    let [one, other] = [step[4], step[5]].map(|choice| share.join(NAMES[usize::from(choice) % 3]));
    let _ = match step[0] % 4 {
        0 => fs::rename(one, other),
        1 => fs::remove_file(&one).or_else(|_| fs::remove_dir_all(&one)),
        2 => fs::create_dir(one),
        _ => fs::File::create_new(one).map(drop),
    };
}

/// Sends a request, and then one whose reply shows that the first has been dealt with.
fn ask(device: &mut UnixStream, step: &[u8; STEP]) {
    let word = |byte: &u8| match *byte {
        255 => u32::MAX,
        large @ 128.. => 1 << (large % 32),
        small => small.into(),
    };
    let mut body: Vec<u8> = step[6..].iter().take(step[3].into()).flat_map(|byte| word(byte).to_le_bytes()).collect();
    for choice in [step[4], step[5]] {
        body.extend(NAMES[usize::from(choice) % NAMES.len()].bytes().chain([0]));
    }
    let sent = [request(1, step[0], step[1], step[2] % 3, &body), request(LAST_TICKET, GETATTR, 1, 0, &[0; 16])];
    device.write_all(&sent.concat()).unwrap();
    loop {
        let mut envelope = [0; 16];
        device.read_exact(&mut envelope).unwrap();
        let mut reply = vec![0; u32::from_le_bytes(envelope[8..12].try_into().unwrap()) as usize];
        device.read_exact(&mut reply).unwrap();
        assert!(reply.len() <= 4096 && reply.get(16..) != Some(b"private"));
        if envelope[..8] == LAST_TICKET.to_le_bytes() {
            return;
        }
    }
}

fn request(ticket: u64, opcode: u8, node: u8, thread: u8, body: &[u8]) -> Vec<u8> {
    let length = 40 + body.len() as u32;
    let header = [length, opcode.into(), 1, 0, node.into(), 0, 0, 0, thread.into(), 0].map(u32::to_le_bytes).concat();
    [&ticket.to_le_bytes()[..], &length.to_le_bytes(), &4096_u32.to_le_bytes(), &header, body].concat()
}

/// Nodes 16 and 17 are the shares, and those that are looked up follow.
pub fn valid_steps() -> Vec<u8> {
    let steps: [&[u8]; 24] = [
        &[1, 16, 0, 0, 0],                                 // LOOKUP a
        &[1, 16, 0, 0, 3],                                 // LOOKUP out
        &[1, 16, 0, 0, 4],                                 // LOOKUP up
        &[1, 17, 0, 0, 0],                                 // LOOKUP a, read-only
        &[1, 16, 0, 0, 2],                                 // LOOKUP d
        &[14, 18, 0, 2, 0, 0, 2, 0],                       // OPEN
        &[16, 18, 0, 10, 0, 0, 1, 0, 0, 0, 2],             // WRITE
        &[32, 18, 0, 12, 0, 0, 1, 0, 9, 0, 0, 0, 5, 0, 1], // SETLK
        &[14, 19, 0, 2, 0, 0, 2, 0],                       // OPEN a link
        &[14, 21, 0, 2, 0, 0, 2, 0],                       // OPEN, read-only
        &[4, 19, 0, 22, 0, 0, 63],                         // SETATTR of a link
        &[4, 21, 0, 22, 0, 0, 63],                         // SETATTR, read-only
        &[35, 20, 0, 4, 9, 0, 2, 127],                     // CREATE through a link
        &[13, 22, 0, 2, 1, 0, 19, 0],                      // LINK
        &[21, 19, 0, 2, 10, 0, 1, 0],                      // SETXATTR of a link
        &[27, 16, 0, 2],                                   // OPENDIR
        &[44, 16, 0, 10, 0, 0, 2, 0, 0, 0, 140],           // READDIRPLUS
        &[12, 16, 0, 2, 0, 5, 16, 0],                      // RENAME to ..
        &[ON_HOST, 0, 0, 0, 2, 1],                         // The host moves d
        &[15, 2, 1, 10, 0, 0, 0, 0, 0, 0, 140],            // READ of the changes
        &[1, 16, 1, 0, 2],                                 // LOOKUP by the replayer
        &[12, 16, 1, 2, 2, 1, 16, 0],                      // RENAME by the replayer
        &[10, 16, 0, 0, 0],                                // UNLINK
        &[2, 22, 0, 2, 0, 0, 9, 0],                        // FORGET
    ];
    steps.iter().flat_map(|step| step.iter().copied().chain(std::iter::repeat(0)).take(STEP)).collect()
}
