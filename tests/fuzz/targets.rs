//! Every parser of berth's own that a guest, an image or a client feeds. None may panic, whatever the bytes.

use std::io::Write;
use std::os::unix::net::UnixStream;

use berth_protocol::{Channel, ChannelKind, Frame, Hello, Position, Process, Request, View};
use berth_vmm::virtio::mock::{Driver, memory};
use berth_vmm::virtio::vsock::Vsock;
use berth_vmm::virtio::vsock::packet::{Header, Ports};
use berth_vmm::virtio::{Device, balloon::Balloon, block::Block, fs::Fs};

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 11] = [
    ("queues", queues),
    ("vsock", vsock),
    ("frames", frames),
    ("files", crate::files::requests),
    ("dns", dns),
    ("layers", layers),
    ("copy", copy),
    ("snapshot", snapshot),
    ("greeting", crate::secrets::greeting),
    ("http1", |input| crate::secrets::requests(berth_secrets::Version::Http1, input)),
    ("http2", |input| crate::secrets::requests(berth_secrets::Version::Http2, input)),
];

fn file(bytes: &[u8], len: u64) -> std::fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and_then(|()| file.set_len(len)).and_then(|()| std::io::Seek::rewind(&mut file)).unwrap();
    file
}

/// The input is the descriptor table, the available ring and the buffers of each device's queue.
fn queues(input: &[u8]) {
    for device in 0..4 {
        let memory = memory(2);
        let [first, second] = [0, 1].map(|index| Driver::new(&memory, index));
        first.scribble(input);
        second.scribble(input);
        let _ = match device {
            0 => Block::new(file(&[], 1 << 16), false).unwrap().serve(&memory, &mut [first.queue]),
            1 => Balloon.serve(&memory, &mut [Driver::new(&memory, 1).queue, second.queue, first.queue]),
            2 => {
                let (near, mut server) = UnixStream::pair().unwrap();
                std::thread::spawn(move || std::io::copy(&mut server, &mut std::io::sink()));
                Fs::new(near).unwrap().serve(&memory, &mut [first.queue, second.queue])
            }
            _ => {
                let mut vsock = Vsock::new(1, UnixStream::pair().unwrap().0).unwrap();
                vsock.connect(1, UnixStream::pair().unwrap().0);
                vsock.serve(&memory, &mut [first.queue, second.queue])
            }
        };
    }
}

/// Each eight bytes are one packet from the guest, and something that the host's socket does.
fn vsock(input: &[u8]) {
    let (memory, (mut host, far)) = (memory(2), UnixStream::pair().unwrap());
    let ([mut rx, mut tx], mut device) = ([0, 1].map(|index| Driver::new(&memory, index)), Vsock::new(0, far).unwrap());
    host.set_nonblocking(true).unwrap();
    for &[op, port, len, claimed, flags, window, consumed, action] in input.as_chunks().0.iter().take(100) {
        let (ports, wide) = (Ports { host: u32::from(port % 2), guest: 0 }, |byte: u8| {
            u32::from(byte).rotate_right(u32::from(action) % 32)
        });
        let header = Header {
            ports,
            op: u16::from(op % 9),
            len: claimed.into(),
            flags: flags.into(),
            window: wide(window),
            consumed: wide(consumed),
        };
        tx.offer(&[&header.encode(false), &vec![0; len.into()]], &[]);
        rx.offer(&[], &[45 + u32::from(len)]);
        let _ = if action == 255 {
            host.shutdown(std::net::Shutdown::Write)
        } else {
            host.write_all(&vec![0; action.into()])
        };
        device.wait(false).unwrap();
        device.turn(&memory, &mut rx.queue, &mut tx.queue).unwrap();
    }
}

fn frames(input: &[u8]) {
    let (mut buffer, mut process) = (input.into(), Process::new(2, false, true));
    let (reader, attached) = process.attach(View::Follow { from: Position::START, input: true }).unwrap();
    let (mut progress, mut channels) =
        (berth_protocol::Progress::new(&attached), [ChannelKind::Exec, ChannelKind::Ssh].map(Channel::new));
    while let Ok(Some(frame)) = Frame::decode(&mut buffer) {
        channels.iter_mut().for_each(|channel| _ = (channel.from_guest(&frame), channel.from_client(&frame)));
        let _ = (Hello::parse(frame.clone()), progress.receive(frame.clone()), progress.spend(9), process.poll(reader));
        match (frame.clone().into_open(), frame) {
            (Ok(Request::Attach { view, .. }), _) => _ = process.attach(view),
            (_, Frame::Input(data)) => _ = process.receive_input(reader, data),
            _ => {}
        }
    }
}

/// There is no resolver, so nothing is sent anywhere.
fn dns(input: &[u8]) {
    let (runtime, network) = (
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap(),
        berth::Network::only(vec!["*.a".parse().unwrap()]),
    );
    let resolution = runtime.block_on(berth::net::dns::resolve(input, true, &network, &[]));
    assert!(
        resolution.response.is_empty()
            || resolution.denied
            || resolution.name.ends_with(".a")
            || resolution.name == "host.berth.internal"
    );
}

/// Mends the checksums, which would otherwise stop nearly every change to a header.
fn as_tar(input: &[u8]) -> Vec<u8> {
    let mut tar = input.to_vec();
    for block in tar.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    tar
}

fn layers(input: &[u8]) {
    let disk = file(&[], 0);
    let mut builder = berth::image::layers::Builder::new(&disk, 1 << 20);
    if (0..2).try_for_each(|_| builder.add(&as_tar(input)[..])).is_ok() {
        builder.text("a").and_then(|_| builder.finish([0; 16])).unwrap();
    }
}

fn copy(input: &[u8]) {
    let outside = tempfile::tempdir().unwrap();
    let _ = berth_runtime::copy::unpack(&as_tar(input)[..], None, &outside.path().join("inside"), 0o777);
    assert!(outside.path().read_dir().unwrap().all(|entry| entry.unwrap().file_name() == "inside"));
}

fn snapshot(input: &[u8]) {
    let mut sum = flate2::Crc::new();
    sum.update(input);
    let state = [b"BERTHVM\n\x01\0\0\0", &sum.sum().to_le_bytes()[..], input].concat();
    let _ = berth_vmm::Snapshot::open(berth_vmm::SnapshotFiles {
        state: file(&state, state.len() as u64),
        memory: file(&[], 0),
    });
}
