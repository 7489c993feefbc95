//! The devices, driven as a guest would, with no KVM.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use berth_vmm::virtio::Device;
use berth_vmm::virtio::block::Block;
use berth_vmm::virtio::mock::{Driver, memory};
use berth_vmm::virtio::vsock::Vsock;
use berth_vmm::virtio::vsock::packet::*;
use virtio_queue::QueueT;

struct Guest<'m> {
    memory: &'m vm_memory::GuestMemoryMmap,
    rx: Driver<'m>,
    tx: Driver<'m>,
    device: Vsock,
    host: UnixStream,
    ports: Ports,
}

impl<'m> Guest<'m> {
    fn connected(memory: &'m vm_memory::GuestMemoryMmap, window: u32) -> Self {
        let ((host, far), mut device) =
            (UnixStream::pair().unwrap(), Vsock::new(1, UnixStream::pair().unwrap().0).unwrap());
        device.connect(80, far);
        let mut guest = Self {
            memory,
            rx: Driver::new(memory, 0),
            tx: Driver::new(memory, 1),
            device,
            host,
            ports: Ports::default(),
        };
        guest.offer();
        guest.ports = guest.receive()[0].0.ports;
        guest.send(Header { op: RESPONSE, window, ..Header::default() }, b"");
        guest
    }

    /// The header straddles two descriptors, and shares the second with data.
    fn offer(&mut self) {
        self.rx.offer(&[], &[10, 100, 900]);
    }

    fn receive(&mut self) -> Vec<(Header, Vec<u8>)> {
        let mut packets = Vec::new();
        loop {
            self.device.wait(false).unwrap();
            self.device.turn(self.memory, &mut self.rx.queue, &mut self.tx.queue).unwrap();
            let Some(bytes) = self.rx.collect() else { return packets };
            packets.push((Header::decode(bytes.first_chunk().unwrap(), true).unwrap(), bytes[HEADER_LEN..].into()));
            self.offer();
        }
    }

    fn send(&mut self, header: Header, data: &[u8]) -> Vec<(Header, Vec<u8>)> {
        let packet = [&Header { ports: self.ports, len: data.len() as u32, ..header }.encode(false)[..], data].concat();
        let (start, rest) = packet.split_at(7);
        self.tx.offer(&[start].into_iter().chain(rest.chunks(20_000)).collect::<Vec<_>>(), &[]);
        self.receive()
    }
}

#[test]
fn each_direction_ends_by_itself_whatever_the_layout() {
    let memory = memory(2);
    let (mut guest, data) = (Guest::connected(&memory, 4096), vec![5; 65_536]);
    let header = |op, flags| Header { op, flags, window: 4096, ..Header::default() };
    guest.send(header(DATA, 0), &data);
    guest.send(header(SHUTDOWN, NO_SEND), b"");
    let mut heard = Vec::new();
    guest.host.read_to_end(&mut heard).unwrap();
    assert_eq!(heard, data);
    guest.host.write_all(b"late").and(guest.host.shutdown(Shutdown::Write)).unwrap();
    assert!(guest.receive().iter().any(|(header, data)| header.op == DATA && data == b"late"));
}

#[test]
fn no_more_is_sent_than_the_guest_has_room_for_in_bytes_or_packets() {
    let memory = memory(2);
    let mut guest = Guest::connected(&memory, 4096);
    let tiny = (0..20).flat_map(|_| guest.host.write_all(b"x").map(|()| guest.receive()).unwrap());
    assert_eq!(tiny.count(), 4);
    guest.host.write_all(&[0; 9000]).unwrap();
    let packets = guest.send(Header { op: CREDIT_UPDATE, window: 500, consumed: 4, ..Header::default() }, b"");
    assert_eq!(packets.iter().map(|(_, data)| data.len()).sum::<usize>(), 500);
}

#[test]
fn sent_packets_are_announced_with_their_credit_even_to_a_guest_that_is_busy_receiving() {
    let memory = memory(2);
    let mut guest = Guest::connected(&memory, 4096);
    // This guest never moves its event index, so after one interrupt it asks for none on the receive queue.
    guest.rx.queue.set_event_idx(true);
    let data = Header { op: DATA, window: 4096, ..Header::default() };
    guest.send(data, &[0; 4096]);
    let before = guest.device.counters().vsock_interrupts;
    let answers = guest.send(data, &[0; 4096]);
    assert_eq!((answers[0].0.op, guest.device.counters().vsock_interrupts), (CREDIT_UPDATE, before + 1));
}

#[test]
fn what_a_full_socket_did_not_take_follows_when_it_has_room() {
    let memory = memory(2);
    let mut guest = Guest::connected(&memory, 4096);
    (0..6).for_each(|_| _ = guest.send(Header { op: DATA, window: 4096, ..Header::default() }, &[1; 60_000]));
    guest.host.set_nonblocking(true).unwrap();
    let mut heard = Vec::new();
    for _ in 0..6 {
        let _ = guest.host.read_to_end(&mut heard);
        guest.receive();
    }
    assert_eq!(heard.len(), 360_000);
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let memory = memory(2);
    let mut guest = Guest::connected(&memory, 4096);
    let mut answers =
        (0..40).flat_map(|_| guest.send(Header { op: DATA, window: 4096, ..Header::default() }, &[0; 60_000]));
    assert!(answers.any(|(header, _)| header.op == RESET));
}

#[test]
fn a_disk_serves_only_what_lies_on_it_and_a_read_only_one_takes_no_write() {
    let (memory, file) = (memory(1), tempfile::tempfile().unwrap());
    file.set_len(4096).unwrap();
    let mut driver = Driver::new(&memory, 0);
    let mut request = |read_only, kind: u64, sector: u64, data: &[u8], room: &[u32]| {
        driver.offer(&[&kind.to_le_bytes(), &[&sector.to_le_bytes(), data].concat()], room);
        let mut disk = Block::new(file.try_clone().unwrap(), read_only).unwrap();
        disk.serve(&memory, std::slice::from_mut(&mut driver.queue)).unwrap();
        disk.settle();
        disk.serve(&memory, std::slice::from_mut(&mut driver.queue)).unwrap();
        driver.collect().unwrap()
    };
    assert_eq!(request(false, 1, 7, &[9; 512], &[1]), [0]);
    assert_eq!(request(false, 1, 8, &[9; 512], &[1]), [1]);
    assert_eq!(request(false, 1, u64::MAX, &[9; 512], &[1]), [1]);
    assert_eq!(request(true, 1, 7, &[3; 512], &[1]), [1]);
    assert_eq!(request(true, 0, 7, &[], &[100, 413]), [&[9; 512][..], &[0]].concat());
    assert_eq!(file.metadata().unwrap().len(), 4096);
}

#[test]
fn a_failed_flush_ends_the_machine_and_is_never_answered() {
    let memory = memory(1);
    let mut driver = Driver::new(&memory, 0);
    let flush = 4_u64.to_le_bytes();
    // A socket cannot be synced.
    let mut disk = Block::new(std::os::fd::OwnedFd::from(UnixStream::pair().unwrap().0).into(), false).unwrap();
    driver.offer(&[&flush, &[0; 8]], &[1]);
    disk.serve(&memory, std::slice::from_mut(&mut driver.queue)).unwrap();
    assert!(disk.settle());
    let failure = disk.serve(&memory, std::slice::from_mut(&mut driver.queue)).unwrap_err();
    assert!(failure.to_string().contains("cannot flush"), "{failure}");
    assert_eq!(driver.collect(), None);
}

#[test]
fn a_flush_holds_up_no_request_behind_it_and_one_from_before_a_reset_is_not_answered() {
    let (memory, file) = (memory(1), tempfile::tempfile().unwrap());
    file.set_len(4096).unwrap();
    let (mut driver, mut disk) = (Driver::new(&memory, 0), Block::new(file, false).unwrap());
    let (write, flush) = (1_u64.to_le_bytes(), 4_u64.to_le_bytes());
    // The size of its answer tells the flush from the write.
    driver.offer(&[&flush, &[0; 8]], &[2]);
    driver.offer(&[&write, &[0; 8], &[7; 512]], &[1]);
    let turn = |disk: &mut Block, driver: &mut Driver| {
        disk.serve(&memory, std::slice::from_mut(&mut driver.queue)).unwrap();
        disk.settle();
        std::iter::from_fn(|| driver.collect()).map(|answer| answer.len()).collect::<Vec<_>>()
    };
    assert_eq!(turn(&mut disk, &mut driver), [1]);
    assert_eq!(turn(&mut disk, &mut driver), [2]);
    driver.offer(&[&flush, &[0; 8]], &[2]);
    assert!(turn(&mut disk, &mut driver).is_empty());
    disk.activate();
    assert!(turn(&mut disk, &mut driver).is_empty());
}

#[test]
fn many_reads_of_what_the_host_has_not_cached_each_get_their_own_bytes() {
    let (memory, mut file) = (memory(1), tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    (0..60).for_each(|block| file.write_all(&[block; 1 << 20]).unwrap());
    file.sync_all().unwrap();
    nix::fcntl::posix_fadvise(&file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    let (mut driver, mut disk) = (Driver::new(&memory, 0), Block::new(file, true).unwrap());
    (0..60_u64).for_each(|block| driver.offer(&[&[0; 8], &(block << 11).to_le_bytes()], &[8192, 1]));
    loop {
        disk.serve(&memory, std::slice::from_mut(&mut driver.queue)).unwrap();
        if !disk.settle() {
            break;
        }
    }
    let mut answers: Vec<_> = std::iter::from_fn(|| driver.collect()).collect();
    answers.sort();
    assert!(answers.into_iter().eq((0..60).map(|block| [&[block; 8192][..], &[0]].concat())));
}
