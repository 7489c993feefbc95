//! Builds images for the tests, and checks the tree that a guest sees against `umoci unpack`.

use std::io::Write;

use berth::image::Digest;
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::harness::*;

/// Compresses a layer.
type Pack = fn(&[u8]) -> Vec<u8>;

pub struct Layer(tar::Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    /// Has `/bin/busybox`, and `sh` and `cat` as links to it.
    pub fn busybox() -> Self {
        let layer = Self::new()
            .entry("bin", EntryType::Directory, "", |_| {})
            .file("bin/busybox", std::fs::read("/bin/busybox").unwrap());
        ["bin/sh", "bin/cat"]
            .into_iter()
            .fold(layer, |layer, name| layer.entry(name, EntryType::Symlink, "busybox", |_| {}))
    }

    /// `data` is a link's target, or a file's contents.
    pub fn entry(
        mut self,
        path: impl AsRef<std::path::Path>,
        kind: EntryType,
        data: impl AsRef<[u8]>,
        adjust: impl FnOnce(&mut Header),
    ) -> Self {
        let (mut header, mut data) = (Header::new_gnu(), data.as_ref());
        header.set_entry_type(kind);
        (_, _, _, _) = (header.set_mode(0o755), header.set_uid(0), header.set_gid(0), header.set_mtime(1));
        if kind.is_symlink() || kind.is_hard_link() {
            header.set_link_name_literal(std::mem::take(&mut data)).unwrap();
        }
        header.set_size(data.len() as u64);
        adjust(&mut header);
        self.0.append_data(&mut header, path, data).unwrap();
        self
    }

    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.entry(path, EntryType::Regular, data, |_| {})
    }

    /// For the next entry.
    pub fn xattr(mut self, name: &str, value: &[u8]) -> Self {
        self.0.append_pax_extensions([(format!("SCHILY.xattr.{name}").as_str(), value)]).unwrap();
        self
    }

    pub fn tar(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and(encoder.finish()).unwrap()
}

/// Writes an OCI layout with one image, `latest`.
pub fn layout(home: &Home, name: &str, layers: &[Vec<u8>], mut config: Value, pack: Pack) {
    let blob = |kind: &str, bytes: &[u8]| {
        let digest = Digest::of(bytes);
        home.write(&format!("{name}/blobs/sha256/{}", digest.hex()), bytes);
        json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": bytes.len() })
    };
    let (architecture, diff_ids) =
        (config["architecture"].take(), layers.iter().map(|layer| Digest::of(layer)).collect::<Vec<_>>());
    let config = json!({ "os": "linux", "architecture": architecture.as_str().unwrap_or("amd64"), "config": config, "rootfs": { "type": "layers", "diff_ids": diff_ids } });
    let layer =
        |bytes: Vec<u8>| blob(if bytes.starts_with(&[0x1f]) { "layer.v1.tar+gzip" } else { "layer.v1.tar" }, &bytes);
    let layers: Vec<_> = layers.iter().map(|bytes| layer(pack(bytes))).collect();
    let manifest = json!({ "schemaVersion": 2, "config": blob("config.v1+json", config.to_string().as_bytes()), "layers": layers });
    let mut entry = blob("manifest.v1+json", manifest.to_string().as_bytes());
    entry["annotations"] = json!({ "org.opencontainers.image.ref.name": "latest" });
    home.write(&format!("{name}/index.json"), json!({ "schemaVersion": 2, "manifests": [entry] }).to_string());
    home.write(&format!("{name}/oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#);
}

/// Compares `folders`, entry by entry, in sandbox `s` and as umoci unpacks the layout; and checks every stored disk.
pub fn assert_like_umoci(home: &Home, name: &str, folders: &str) {
    let list = format!(
        "{{ B=/bin/busybox; $B find {folders} ! -type d -exec $B stat -c '%N %f %u %g %s %h %Y %t %T' {{}} +
        $B find {folders} -type d -exec $B stat -c '%n %f %u %g' {{}} +; $B find {folders} -type f -exec $B md5sum {{}} +; }} | /bin/busybox sort"
    );
    let expected = home
        .shell(&format!(
            "umask 022; umoci unpack --image {name}:latest {name}.umoci >&2; cd {name}.umoci/rootfs; {list}"
        ))
        .ok();
    let seen = home.guest(&format!("cd /; {list}")).ok();
    let is_store = |line: &&str| ["var/lib/docker ", "var/lib/container"].iter().any(|store| line.starts_with(store));
    let seen: String = seen.split_inclusive('\n').filter(|line| !is_store(line)).collect();
    let difference = expected.lines().zip(seen.lines()).find(|(expected, seen)| expected != seen);
    assert!(expected.len() > 500 && expected == seen, "{difference:?}");
    home.shell("for disk in home/images/disks/*; do fsck.erofs --extract $disk; done").ok();
}

#[test]
fn whiteouts_apply_whatever_their_order_and_compression() {
    let home = Home::new();
    let first = Layer::busybox().file("t/a", "").file("t/d/old", "").file("t/x/y", "").tar();
    let second =
        Layer::new().file("t/.wh.a", "").file("t/d/new", "").file("t/d/.wh..wh..opq", "").file("t/x", "file").tar();
    let packs: [Pack; 3] = [<[u8]>::to_vec, gzip, |bytes| zstd::encode_all(bytes, 1).unwrap()];
    for (index, pack) in packs.into_iter().enumerate() {
        layout(&home, &format!("i{index}"), &[first.clone(), second.clone()], json!({}), pack);
        assert_eq!(
            home.ok(&format!("run oci:i{index} sh -c 'busybox find /t | busybox sort; cat /t/x'")),
            "/t\n/t/d\n/t/d/new\n/t/x\nfile"
        );
        layout(&home, &format!("cut{index}"), &[pack(&first)[..400_000].to_vec()], json!({}), <[u8]>::to_vec);
        home.run(&format!("pull oci:cut{index}")).refused(&["cut short"]);
    }
    assert_eq!(home.shell("ls home/images/disks | wc -l; ls -A home/images/tmp").ok(), "3\n");
}

#[test]
fn a_layer_may_end_with_its_last_byte_of_content_but_no_sooner() {
    let (home, last) = (Home::new(), Layer::new().file("last", "whole").tar());
    let end = last.windows(5).position(|bytes| bytes == b"whole").unwrap() + 5;
    layout(&home, "unpadded", &[Layer::busybox().tar(), last[..end].to_vec()], json!({}), gzip);
    assert_eq!(home.ok("run oci:unpadded cat /last"), "whole");
    layout(&home, "short", &[last[..end - 1].to_vec()], json!({}), gzip);
    home.run("pull oci:short").refused(&["cut short"]);
}

#[test]
fn random_stacks_unpack_as_with_umoci() {
    let (home, mut random) = (Home::new(), fastrand::Rng::with_seed(5));
    let mut layers = vec![Layer::busybox().tar()];
    for _ in 0..6 {
        let mut layer = Layer::new().entry("t", EntryType::Directory, "", |_| {});
        for stack in 0..30 {
            layer = layer.entry(format!("t/{stack}"), EntryType::Directory, "", |_| {});
            for folder in ["p", "q", "q/r"].map(|name| format!("t/{stack}/{name}")) {
                let (mode, owner, time, len) =
                    (random.u32(..0o10000), random.u64(..70_000), random.u64(..1 << 32), random.usize(..9000));
                let adjust = move |header: &mut Header| {
                    _ = (
                        header.set_mode(mode),
                        header.set_uid(owner),
                        header.set_gid(owner / 2),
                        header.set_mtime(time),
                    )
                };
                let name = random.choice(["a".into(), "b".into(), "-".into(), "l".repeat(240)]).unwrap();
                let path = format!("{folder}/{name}");
                layer = layer.entry(&folder, EntryType::Directory, "", adjust);
                layer = match random.u8(..9) {
                    0 => layer.file(&format!("{folder}/.wh.{name}"), ""),
                    1 => layer.file(&format!("{folder}/.wh..wh..opq"), ""),
                    2 => layer.entry(path, EntryType::Symlink, "../elsewhere", adjust),
                    3 => layer.entry(path, EntryType::Fifo, "", adjust),
                    4 => layer.entry(path, EntryType::Char, "", |header| {
                        _ = (header.set_device_major(240), header.set_device_minor(300))
                    }),
                    5 => layer.entry(&path, EntryType::Directory, "", adjust).file(&format!("{path}/{len}"), "inner"),
                    6 => layer.file(&format!("{folder}/f"), noise(len)).entry(
                        path,
                        EntryType::Link,
                        format!("{folder}/f"),
                        |_| {},
                    ),
                    _ => layer.entry(path, EntryType::Regular, noise(len), adjust),
                };
            }
        }
        layers.push(layer.tar());
    }
    home.shell("mkdir -p odd/t; cd odd; for f in gnu pax; do truncate -s 3M t/$f; echo end >>t/$f; tar -S --format=$f -cf ../$f.tar t/$f; done; touch t/$'\\xff'; tar -rf ../gnu.tar t/$'\\xff'").ok();
    layers.extend(["gnu.tar", "pax.tar"].map(|name| std::fs::read(home.path(name)).unwrap()));
    // umoci does not read GNU's old sparse entries.
    layout(&home, "old", &[layers[0].clone(), layers.remove(7)], json!({}), gzip);
    assert_eq!(
        home.ok("run oci:old sh -c 'busybox ls /t | busybox wc -l; busybox tail -c +3145729 /t/gnu'"),
        "2\nend\n"
    );
    layout(&home, "stack", &layers, json!({}), gzip);
    home.ok("create --name s oci:stack");
    assert_like_umoci(&home, "stack", "t");
}
