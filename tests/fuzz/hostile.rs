//! The fuzz targets in a short, seeded form, and inputs that were made by hand to do harm.
//! With `BERTH_CORPUS` set, it also writes its valid inputs there for `scripts/fuzz` to start from.

mod files;
mod secrets;
mod targets;

use berth_protocol::{Attached, Frame, Message, Stream};
use tar::EntryType::{self, Directory, Link, Regular, Symlink};

/// Names are written as they are, with none of the tar crate's checks.
fn tar(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, kind, target) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        let _ = (header.set_entry_type(*kind), header.set_mode(0o4755), header.set_size(0), header.set_cksum());
        archive.append(&header, &[][..]).unwrap();
    }
    archive.into_inner().unwrap()
}

fn valid_input(target: &str) -> Vec<u8> {
    match target {
        "queues" => [
            &[1, 0, 0, 0][..],
            &[0, 0x40, 0, 0, 0, 0, 0, 0, 60, 0, 0, 0, 1, 0, 1, 0],
            &[0, 0x50, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 2, 0, 0, 0],
            &[0; 60],
        ]
        .concat(),
        "vsock" => [[1, 0, 0, 0, 0, 255, 0, 0], [5, 0, 9, 9, 0, 255, 0, 32], [4, 0, 0, 0, 2, 255, 3, 64]].concat(),
        "frames" => {
            let attached =
                Message::Attached(Attached { pid: 2, terminal: false, from: Default::default(), input_offset: 0 });
            let frames = [
                attached.into(),
                Message::Credit(9).into(),
                Frame::Output(Stream::Stdout, "x".into()),
                Frame::Input("x".into()),
            ];
            frames
                .map(|frame| frame.encode().map(|(header, payload)| [&header[..], &payload].concat()).unwrap())
                .concat()
        }
        "files" => files::valid_steps(),
        "greeting" => secrets::valid_greeting(),
        "http1" => secrets::valid_http1(),
        "http2" => secrets::valid_http2(),
        "dns" => b"ok\x01\0\0\x01\0\0\0\0\0\0\x01b\x01a\0\0\x01\0\x01".into(),
        "snapshot" => vec![1, 1, 0, 1, 4, 0, 0, 0, 0],
        _ => tar(&[
            ("d", Directory, ""),
            ("d/a", Regular, ""),
            ("d/l", Symlink, ".."),
            ("d/h", Link, "d/a"),
            ("d/.wh.a", Regular, ""),
        ]),
    }
}

#[test]
fn damaged_input_panics_no_parser() {
    let mut random = fastrand::Rng::with_seed(1);
    for (name, target) in targets::TARGETS {
        std::env::var("BERTH_CORPUS")
            .into_iter()
            .for_each(|corpus| std::fs::write(format!("{corpus}/{name}/seed"), valid_input(name)).unwrap());
        for _ in 0..1000 {
            let mut input = valid_input(name);
            for _ in 0..random.usize(..12) {
                let at = random.usize(..input.len());
                input[at] = [0, 255, b'/', b'.', b'7', random.u8(..)][random.usize(..6)];
            }
            assert!(std::panic::catch_unwind(|| target(&input)).is_ok(), "{name}: {input:?}");
        }
    }
}

#[test]
fn the_valid_inputs_for_secrets_reach_the_code_that_matters() {
    use berth_secrets::{Greeting, GreetingReader, Version};
    let greeting = Greeting::Tls { name: Some("a.test".into()), speaks_http: true };
    assert_eq!(GreetingReader::default().read(&secrets::valid_greeting()), greeting);
    assert_eq!(secrets::uses(Version::Http1, &secrets::valid_http1()), 2);
    assert_eq!(secrets::uses(Version::Http2, &secrets::valid_http2()), 1);
}

fn import(layer: &[u8], max_bytes: u64) -> Result<(), berth::image::Error> {
    berth::image::layers::Builder::new(&tempfile::tempfile().unwrap(), max_bytes).add(layer)
}

#[test]
fn folders_that_a_path_only_implies_count_against_the_limit() {
    let layer = tar(&[(&"d/".repeat(49), Directory, "")]);
    assert!(matches!(import(&layer, 100 << 10), Err(berth::image::Error::TooLarge(_))));
    import(&layer, 300 << 10).unwrap();
}

#[test]
fn a_layer_that_only_makes_work_is_refused() {
    // Each opaque whiteout looks at every name in its folder.
    let names: Vec<_> = (0..10_001).map(|number| format!("d/{number}")).collect();
    let files = names.iter().map(|name| (name.as_str(), Regular, ""));
    let entries: Vec<_> = files.chain([("d/.wh..wh..opq", Regular, "")].repeat(10_001)).collect();
    assert!(matches!(import(&tar(&entries), 1 << 30), Err(berth::image::Error::TooManyEntries)));
}

#[test]
fn a_guest_does_not_choose_the_name_of_what_is_copied_out() {
    let (folder, stream) = (tempfile::tempdir().unwrap(), tar(&[(".profile", Regular, "")]));
    assert!(berth_runtime::copy::unpack(&stream[..], Some("asked".as_ref()), folder.path(), 0o777).is_err());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
