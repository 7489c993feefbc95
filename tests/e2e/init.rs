//! What PID 1 is to a workload, and what programs expect of a machine.

use serde_json::json;

use crate::harness::*;
use crate::layers::{Layer, layout};
use crate::ssh::configure;

#[test]
fn a_main_process_can_be_pid_1_of_a_namespace_that_others_join() {
    let home = Home::new();
    let main = "trap 'echo ends; exit 7' TERM; mount -t tmpfs run /tmp; echo mounted >/tmp/file; echo $$; while :; do sleep 0.1; done";
    home.berth("run -d --name s --init=false builtin sh -c").arg(main).run().ok();
    configure(&home);
    eventually("the main process runs", || home.ok("logs s") == "1\n");
    let look = "cat /proc/1/comm /tmp/file; echo joined >/proc/1/fd/1";
    assert_eq!(home.guest(look).ok(), "sh\nmounted\n");
    assert_eq!(home.shell(&format!("ssh -F ssh.conf s.berth '{look}'")).ok(), "sh\nmounted\n");
    let copies = "berth cp s:/tmp/file by-cp; scp -F ssh.conf s.berth:/tmp/file by-scp; cat by-cp by-scp";
    assert_eq!(home.shell(copies).ok(), "mounted\nmounted\n");
    assert_eq!(home.run("exec --timeout 1 s sleep 999").code, 124);
    assert!(home.ok("top s").contains("trap"));

    home.ok("stop s");
    assert_eq!((home.ok("logs s").as_str(), home.run("wait s").code), ("1\njoined\njoined\nends\n", 7));
    home.ok("start s");
    assert_eq!(home.guest("cat /proc/1/comm").ok(), "sh\n");
    assert_eq!(home.run("run --init=false builtin /missing").code, 127);
    home.run("create --init=false builtin").refused(&["no main process"]);
}

#[test]
fn an_entrypoint_of_init_is_pid_1_unless_that_is_turned_down() {
    let home = Home::new();
    let layer = Layer::busybox().file("init", "#!/bin/sh\n[ $$ = 1 ]\n");
    layout(&home, "image", &[layer.tar()], json!({ "Entrypoint": ["/init"] }), <[u8]>::to_vec);
    assert_eq!([home.run("run oci:image").code, home.run("run --init oci:image").code], [0, 1]);
}

#[test]
fn logging_through_the_agents_pid_reaches_the_main_output() {
    let home = Home::new();
    let script = "echo out >/proc/1/fd/1; echo err >/proc/1/fd/2";
    let ran = home.berth("run builtin sh -c").arg(script).run();
    assert_eq!((ran.out().as_str(), ran.err.as_str()), ("out\n", "err\n"));
    assert_eq!(home.berth("run -t builtin sh -c").arg(script).run().ok(), "out\r\nerr\r\n");

    let nested = "unshare -Urmpf --mount-proc cat /proc/1/comm";
    let main = format!("{script}; {nested}; touch /tmp/done; exec sleep 999");
    home.berth("run -d --name s -u nobody builtin sh -c").arg(main).run().ok();
    eventually("it has written", || home.ok("logs s") == "out\ncat\n");
    assert_eq!(home.run("logs s").err, "err\n");
    eventually("the agent still finds its own descriptors", || home.ok("diff s").contains("A /tmp/done"));
}

#[test]
fn an_ordinary_user_has_the_usual_devices_and_programs_of_32_bits() {
    let home = Home::new();
    let source = ".globl _start\n_start: mov $1, %eax; mov $32, %ebx; int $0x80\n";
    home.tool("gcc")
        .args(["-m32", "-nostdlib", "-static", "-o", "i386", "-xassembler", "-"])
        .feed(source.as_bytes())
        .ok();
    home.shell("chmod 755 i386").ok();
    let script = "cd /dev; stat -Lc %a null zero full random urandom tty ptmx fuse net/tun shm mqueue | uniq
        grep -c ' /dev/shm ' /etc/mtab; /i386; echo $?";
    let ran = home.berth("run -u nobody -v ./i386:/i386:ro builtin sh -c").arg(script).run();
    assert_eq!(ran.ok(), "666\n1777\n1\n32\n");
}
