//! Files, in an image that has no program at all.

use std::io::Write;

use serde_json::json;

use super::server::{Server, read_through};
use crate::harness::*;
use crate::layers::{Layer, gzip, layout};

const FILES: &str = "/sandboxes/s/files";

fn with_empty_image() -> Home {
    let home = Home::new();
    let layer = Layer::new().file("etc/passwd", "root:x:0:0::/:/none\nann:x:1000:1000::/:/none\n").tar();
    layout(&home, "empty", &[layer], json!({}), gzip);
    home.ok("create --name s -w /work --tmpfs /small:size=64k oci:empty");
    home
}

#[test]
fn files_are_read_and_written_with_a_users_rights_and_a_cut_write_changes_nothing() {
    let home = with_empty_image();
    let server = Server::start(&home, "--listen 127.0.0.1:0");
    let call = |method: &str, rest: &str| server.call(&format!("{method} {FILES}{rest}"));
    let write = |rest: &str, data: &[u8]| server.send(&format!("PUT {FILES}/content?path={rest}"), data);
    let data = noise(3 << 20);
    assert_eq!(write("a/b%20%C3%A9%0A", &data).json(200)["path"], "/work/a/b é\n");
    assert!(call("GET", "/content?path=/work/a/b%20%C3%A9%0A").body == data);
    assert_eq!(call("GET", "/content?path=a/b%20%C3%A9%0A&offset=1000000&length=5").body, data[1_000_000..][..5]);

    write("/ann/file&user=ann", b"x").refused(403, "file_denied", "another user");
    call("POST", "/folder?path=/ann&mode=511").json(200);
    assert_eq!(write("/ann/file&user=ann&mode=448", b"first").json(200)["owner"], "ann");
    let replaced = write("/ann/file", b"second").json(200);
    assert_eq!((&replaced["owner"], &replaced["mode"]), (&json!("ann"), &json!(0o700)));
    call("GET", "/content?path=/ann/file&user=1001").refused(403, "file_denied", "/ann/file");
    call("GET", "/content?path=/ann/file&user=bob").refused(422, "no_such_user", "bob");
    call("GET", "/content?path=/ann/file -H 'If-Match: \"old\"'").refused(412, "file_changed", "from its start");

    let count = || call("GET", "/list?path=/ann").json(200).as_array().unwrap().len();
    let mut cut = server.open(&format!("PUT {FILES}/content?path=/ann/file"), "Content-Length: 100\r\n");
    cut.get_mut().write_all(b"a part").unwrap();
    eventually("the write has begun", || count() == 2);
    drop(cut);
    eventually("the write is given up", || count() == 1);
    assert_eq!(call("GET", "/content?path=/ann/file").body, b"second");

    write("/small/file", &data[..200_000]).refused(422, "guest_full", "larger disk");
    assert_eq!(call("GET", "/list?path=/small").json(200), json!([]));
    call("GET", "/content?path=/dev/zero").refused(409, "wrong_file_type", "no regular file");
    write("/ann/file&mode=0644", b"x").refused(400, "invalid_argument", "decimal");
    write("/ann", b"x").refused(409, "wrong_file_type", "a folder");
    call("DELETE", "?path=/ann").refused(409, "folder_not_empty", "recursively");
    call("GET", "/stat?path=a%00").refused(400, "invalid_argument", "zero byte");
}

#[test]
fn a_tree_goes_in_and_out_and_a_watch_sees_it() {
    let home = with_empty_image();
    let server = Server::start(&home, "--listen 127.0.0.1:0");
    server.call(&format!("POST {FILES}/folder?path=/w")).json(200);
    let mut watch = server.open(&format!("GET {FILES}/watch?path=/w&recursive=true"), "");
    read_through(&mut watch, "watching");
    home.shell(&format!("{}; tar -cf tree.tar tree", crate::ports::MAKE_TREE)).ok();
    let archive = std::fs::read(home.path("tree.tar")).unwrap();
    server.send(&format!("PUT {FILES}/tree?path=/cut"), &archive[..9000]).refused(422, "copy_failed", "no whole tar");
    server.send(&format!("PUT {FILES}/tree?path=/w"), &archive).json(204);
    read_through(&mut watch, r#"{"event":"created","path":"tree/sub/empty"}"#);
    home.write("back.tar", server.call(&format!("GET {FILES}/tree?path=/w/tree")).body);
    home.shell("mkdir back; tar -xf back.tar -C back; diff -r --no-dereference tree back/tree").ok();

    server.call(&format!("POST {FILES}/move?path=/w/tree/sub&to=/w/moved")).json(200);
    read_through(&mut watch, r#"{"event":"created","path":"moved"}"#);
    server.send(&format!("PUT {FILES}/content?path=/w/moved/data"), b"new").json(200);
    assert!(!read_through(&mut watch, r#"{"event":"written","path":"moved/data"}"#).contains(".berth"));
    server.call(&format!("DELETE {FILES}?path=/w&recursive=true")).json(204);
    read_through(&mut watch, "no_such_file");

    let watchers = || home.ok("top s").matches("berth-copy").count();
    let mut watch = server.open(&format!("GET {FILES}/watch?path=/"), "");
    read_through(&mut watch, "watching");
    assert_eq!(watchers(), 1);
    drop(watch);
    eventually("the watcher has ended", || watchers() == 0);
}
