//! `commit`, `diff`, `tag`, `save` and `push`.

use std::net::TcpStream;

use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};
use tar::EntryType;

use crate::debian::CAPABILITY;
use crate::harness::*;
use crate::layers::{Layer, assert_like_umoci, gzip, layout};

/// Every name under /t with all that a layer can say of it. A folder's size and links are its file system's own.
const LISTING: &str = "cd /; B=busybox; { $B find t ! -type d -exec $B stat -c '%N %f %u %g %s %h %y %t %T' {} +
    $B find t -type d -exec $B stat -c '%n %f %u %g' {} +; $B find t -type f -size -9999 -exec $B md5sum {} +; } | $B sort";

const CHANGES: &str = "set -e; cd /t; B=busybox
    $B mv moved renamed; echo new >renamed/inner/new; $B rm renamed/inner/dropped
    echo written >>linked/one
    $B rm deleted pair/b; $B rm -r emptied; $B mkdir emptied; echo fresh >emptied/fresh
    $B rm -r was-folder was-file; echo file >was-folder; $B mkdir was-file
    $B ln kept/file also-kept; echo x >first; $B ln first second; $B ln -s nowhere dangling
    $B mkfifo fifo; $B mknod null c 1 3; $B chown 70000:8 owned; $B chmod 4711 owned; $B chmod 700 closed
    $B mv capable still-capable; echo long >$($B printf %0200d 7); echo odd >\"$($B printf 'a\\nb\\377')\"
    echo end | $B dd of=sparse bs=1M seek=30 2>/dev/null";

fn base(home: &Home) {
    let mut layer = Layer::busybox().xattr("security.capability", &CAPABILITY).file("t/capable", "program");
    for name in ["moved/a", "moved/inner/b", "moved/inner/dropped", "linked/one", "deleted", "emptied/old", "pair/a"] {
        layer = layer.file(&format!("t/{name}"), name);
    }
    for name in ["was-folder/x", "was-file", "kept/file", "untouched/file", "owned", "closed/file"] {
        layer = layer.file(&format!("t/{name}"), name);
    }
    for (name, target) in [("t/far/two", "t/linked/one"), ("t/pair/b", "t/pair/a"), ("t/moved/twin", "t/kept/file")] {
        layer = layer.entry(name, EntryType::Link, target, |_| {});
    }
    let config =
        json!({ "Entrypoint": ["sh", "-c"], "Cmd": ["echo base"], "Env": ["A=0"], "Labels": { "from": "base" } });
    layout(home, "base", &[layer.tar()], config, gzip);
}

fn config_of(home: &Home, image: &str) -> Value {
    let config = home.shell(&format!("berth save -o c.tar {image}; skopeo inspect --config docker-archive:c.tar")).ok();
    serde_json::from_str::<Value>(&config).unwrap()["config"].take()
}

#[test]
fn an_image_has_all_that_its_sandbox_had_whether_that_ran_or_not() {
    let home = Home::new();
    base(&home);
    home.shell("mkdir share; echo secret >share/file").ok();
    home.ok("create --name s -v ./share:/mnt/deep/share -v cache:/cache --tmpfs /scratch oci:base");
    assert_eq!(home.ok("diff s"), "");
    home.guest(CHANGES).ok();
    let expected = home.guest(LISTING).ok();

    let diff = home.ok("diff s");
    for line in ["D /t/moved", "A /t/renamed/inner/b", "C /t/far/two", "D /t/emptied/old", "C /t/closed", "D /t/pair/b"]
    {
        assert!(diff.lines().any(|listed| listed == line), "{line} is not in {diff}");
    }
    assert!(diff.lines().all(|line| line[2..].starts_with("/t")), "{diff}");
    assert!(!diff.contains("untouched") && !diff.contains("pair/a"), "{diff}");

    home.ok("commit s running");
    assert_eq!(home.guest("echo on").ok(), "on\n");
    home.ok("stop s");
    assert_eq!(home.ok("diff s"), diff);
    home.ok("commit s stopped");
    assert_eq!((home.state(), home.json("inspect s")["generation"].clone()), ("stopped".into(), json!(1)));
    assert_eq!(home.berth("run running").arg(LISTING).run().ok(), expected);
    assert_eq!(home.ok("run stopped 'busybox ls /'"), "bin\ndev\netc\nproc\nsys\nt\n");

    // An archive holds the same, as other programs and berth itself read it.
    home.shell("berth save -o saved.tar stopped; skopeo copy -q docker-archive:saved.tar oci:saved:latest").ok();
    home.shell("skopeo copy -q oci-archive:saved.tar dir:as-oci; berth rm s; berth rmi running stopped").ok();
    assert_eq!(home.shell("berth load <saved.tar").ok(), "stopped:latest\n");
    home.ok("create --name s stopped");
    assert_eq!(home.guest(LISTING).ok(), expected);
    assert_like_umoci(&home, "saved", "t");
    let capability = "python3 -c 'import os; print(os.getxattr(\"saved.umoci/rootfs/t/still-capable\", \"security.capability\")[4])'";
    assert_eq!(home.shell(capability).ok(), "10\n");
    assert!(!home.path("saved.umoci/rootfs/etc").exists());
}

#[test]
fn an_image_has_its_sandboxs_configuration_and_the_changes_to_that() {
    let home = Home::new();
    base(&home);
    assert_eq!(home.ok("run --name s -e B=1 -w /work -u 7 --stop-signal INT oci:base 'echo $A $B $C'"), "0 1\n");
    home.run("commit -c 'RUN make' s app").refused(&["RUN make", "ENTRYPOINT"]);
    home.run("commit s builtin").refused(&["builtin", "app:1"]);
    let id = home.ok("commit -c 'ENV C=2 A=3' -c 'EXPOSE 80' -c 'LABEL by=me' s app");
    assert_eq!(home.ok(&format!("run {id}")), "3 1 2\n");
    let expected = json!({
        "Entrypoint": ["sh", "-c"], "Cmd": ["echo $A $B $C"], "Env": ["B=1", "C=2", "A=3"], "User": "7",
        "WorkingDir": "/work", "StopSignal": "2", "ExposedPorts": { "80/tcp": {} }, "Labels": { "from": "base", "by": "me" },
    });
    assert_eq!(config_of(&home, "app"), expected);
}

#[test]
fn a_commit_takes_room_by_its_change_and_outlasts_what_it_was_made_from() {
    let home = Home::new();
    let mut layer = Layer::busybox().file("big", noise(30 << 20));
    for number in 0..5000 {
        layer = layer.file(&format!("many/{}/{number}", number / 10), "");
    }
    layout(&home, "base", &[layer.tar()], json!({}), <[u8]>::to_vec);
    home.ok("pull oci:base");
    home.ok("tag oci:base app");
    let (before, depth) = (home.size("home/images"), scale(3, 70));
    for number in 1..=depth {
        home.ok("create --name s app");
        home.guest(&format!("echo {number} >>/many/7/70; [ -e /hole ] || busybox truncate -s 100G /hole")).ok();
        home.ok("commit s app");
        home.ok("rm -f s");
        if number == 3 {
            assert!(home.size("home/images") - before < 1 << 20);
        }
    }
    home.ok("create --name s app");
    home.ok("rmi oci:base");
    home.ok("prune");
    let check = "cat /many/7/70; busybox find /many -type f | busybox wc -l; busybox stat -c %s /big /hole";
    assert_eq!(home.guest(check).ok(), seq(depth) + "5000\n31457280\n107374182400\n");
    home.run("rmi app").refused(&["used by a sandbox"]);
    home.shell("berth rm -f s; berth rmi app").ok();
    assert_eq!(home.shell("ls -A home/images/disks").ok(), "");
}

#[test]
fn a_commit_is_of_one_moment_and_a_killed_one_leaves_nothing() {
    let home = Home::with_sandbox("");
    home.guest("dd if=/dev/urandom of=/m bs=1M count=24 2>/dev/null").ok();
    // The two files come before and after the large one, and never differ by more than one.
    home.ok("exec -d s sh -c 'while :; do echo >>/a; echo >>/z; done'");
    home.guest("until [ -s /z ]; do sleep 0.1; done").ok();
    home.ok("commit s app");
    let apart = home.ok("run app sh -c 'echo $(($(wc -c </a) - $(wc -c </z)))'");
    assert!(["0\n", "1\n"].contains(&apart.as_str()), "{apart}");

    let disks = || home.shell("ls -A home/images/disks home/images/tmp").ok();
    let before = disks();
    let commit = home.berth("commit s killed").start();
    home.lists("channels s", json!({ "kind": "copy", "state": "open" }));
    commit.signal(SIGKILL);
    home.guest("size=$(wc -c </a); while [ $(wc -c </a) = $size ]; do sleep 0.1; done").ok();
    assert_eq!(disks(), before);

    home.guest("touch /.wh.name").ok();
    home.run("commit s bad").refused(&["/.wh.name", "deletion"]);
    assert!(!home.ok("images -q").contains("bad"));
}

#[test]
fn a_push_needs_its_login_and_sends_a_base_once() {
    let home = Home::with_sandbox("");
    private_network(&home);
    home.shell("htpasswd -Bbc users ann secret").ok();
    let config = format!(
        "version: 0.1\nlog: {{level: error, accesslog: {{disabled: true}}}}\nstorage: {{filesystem: {{rootdirectory: {}}}}}\n\
        http: {{addr: '127.0.0.1:5000'}}\nauth: {{htpasswd: {{realm: r, path: users}}}}",
        home.path("data").display()
    );
    let _registry = home.tool("docker-registry").arg("serve").arg(home.write("registry.yml", config)).start();
    eventually("the registry listens", || TcpStream::connect(("127.0.0.1", 5000)).is_ok());

    home.run("push 127.0.0.1:5000/app:1").refused(&["no image"]);
    home.guest("echo one >/file").ok();
    home.ok("commit s app");
    home.ok("tag app 127.0.0.1:5000/app:1");
    home.run("push 127.0.0.1:5000/app:1").refused(&["refused the login"]);
    home.write(".docker/config.json", r#"{"auths": {"127.0.0.1:5000": {"auth": "YW5uOnNlY3JldA=="}}}"#);
    let digest = home.ok("push 127.0.0.1:5000/app:1");
    let before = home.size("data");
    home.guest("echo two >/file").ok();
    home.ok("commit s 127.0.0.1:5000/app:2");
    home.ok("push 127.0.0.1:5000/app:2");
    assert!(home.size("data") - before < 300 << 10);

    home.shell("berth rm -f s; berth prune -a").ok();
    assert_eq!(home.ok(&format!("run 127.0.0.1:5000/app@{} cat /file", digest.trim())), "one\n");
    assert_eq!(home.ok("run 127.0.0.1:5000/app:2 cat /file"), "two\n");
}

#[test]
fn the_library_commits_and_copies_without_a_running_sandbox() {
    let home = Home::with_sandbox("");
    home.ok("stop s");
    let (berth, name) = (home.library(), "s".parse().unwrap());
    block_on(async {
        berth.copy_in(&name, &home.write("note", "kept"), "/note".as_ref(), Some("user")).await.unwrap();
        let changes = berth.diff(&name).await.unwrap();
        assert_eq!((changes.len(), changes[0].kind), (1, berth::ChangeKind::Added));
        let image = berth.commit(&name, &"app".parse().unwrap(), &["ENV FILE=/note"]).await.unwrap();
        let sandbox =
            berth.sandbox(berth.options()).volume(&"v".parse().unwrap(), "/v", false).create(&image).await.unwrap();
        let output = sandbox.spawn(berth::Exec::new(["sh", "-c", "stat -c %U $FILE"])).await.unwrap().output().await;
        assert_eq!(output.unwrap().stdout, b"user\n");
        berth.update(sandbox.name()).label("a", "b").apply().await.unwrap();
        assert_eq!(sandbox.info().await.unwrap().labels["a"], "b");
        assert_eq!(berth.volumes().unwrap()[0].held_by, [sandbox.name().to_string()]);
    });
}
