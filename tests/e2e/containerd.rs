//! The shim, through a real containerd. `scripts/cluster` has the rest, with Kubernetes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::harness::*;

const CONFIG: &str = r#"version = 2
root = "HOME/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"#;
const IMAGE: &str = "docker.io/local/busybox:1";
const POD_ADDRESS: &str = "10.244.0.2";
const IN_POD: &str = "--annotation io.kubernetes.cri.sandbox-id=pod";

const UDP_ECHO: &str = r"#include <netinet/in.h>
#include <unistd.h>
int main(void) {
    struct sockaddr_in address = {AF_INET, htons(5000)};
    socklen_t len = sizeof address;
    char data[9];
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    if (bind(fd, (void *)&address, len) || daemon(0, 0)) return 1;
    return sendto(fd, data, recvfrom(fd, data, sizeof data, 0, (void *)&address, &len), 0, (void *)&address, len) < 0;
}";

/// A containerd with a `/run` and a network of this thread's own.
struct Node {
    containerd: Running,
    home: Home,
}

impl Node {
    fn new() -> Self {
        let home = Home::new();
        private_network(&home);
        home.cramp("/run", "16m");
        home.write("containerd.toml", CONFIG.replace("HOME/", &home.path("").display().to_string()));
        home.shell("berth pull builtin; berth tag builtin local/busybox:1; berth save -o image.tar local/busybox:1")
            .ok();
        home.ok("prune --all");
        let node = Self { containerd: Self::start_containerd(&home), home };
        node.ok("images import image.tar");
        node
    }

    fn start_containerd(home: &Home) -> Running {
        let containerd = home.tool("sh").args(["-c", "exec containerd -c containerd.toml 2>>containerd.log"]).start();
        eventually("containerd answers", || home.shell("ctr --connect-timeout 1s version").code == 0);
        containerd
    }

    fn ctr(&self, line: &str) -> Command {
        let mut command = self.home.tool("ctr");
        command.args(shlex::split(line).unwrap());
        command
    }

    #[track_caller]
    fn ok(&self, line: &str) -> String {
        self.ctr(line).run().ok()
    }

    /// The machine's cgroups are left alone.
    fn run(&self, options: &str, id: &str, script: &str) -> Command {
        let mut command = self.ctr(&format!("run --runtime io.containerd.berth.v2 --cgroup '' {options} {IMAGE} {id}"));
        command.args(["sh", "-c", script]);
        command
    }

    fn exec(&self, id: &str, script: &str) -> Ran {
        self.ctr(&format!("task exec --exec-id {} {id} sh -c", fastrand::u32(..))).arg(script).run()
    }

    fn start_pod(&self) {
        self.home
            .shell(&format!("ip netns add pod; ip -n pod link set lo up; ip -n pod a add {POD_ADDRESS} dev lo"))
            .ok();
        self.in_pod("ip address add fd00::2 dev lo").ok();
        let kind = "--annotation io.kubernetes.cri.container-type=sandbox";
        self.run(&format!("-d --null-io --with-ns network:/run/netns/pod {IN_POD} {kind}"), "pod", "").run().ok();
    }

    fn in_pod(&self, script: &str) -> Ran {
        self.home.tool("ip").args(["netns", "exec", "pod", "sh", "-c", script]).run()
    }

    fn remove_all(self, ids: &str) {
        self.ok(&format!("task delete --force {ids}"));
        self.assert_nothing_left();
    }

    fn assert_nothing_left(self) {
        eventually("no shim is left", || fs::read_dir("/run/containerd/s").unwrap().count() == 0);
        drop(self.containerd);
        self.home.assert_nothing_left();
    }
}

#[test]
fn a_container_has_its_streams_status_privileges_and_mounts() {
    let node = Node::new();
    let message = node.home.write("pods/uid/containers/main/1", "");
    node.home.shell("mkdir -m 777 share").ok();
    let mount = |host: &str, guest: &str| format!("--mount type=bind,src={host},dst={guest},options=rbind");
    let mounts = [
        mount(message.to_str().unwrap(), "/dev/termination-log"),
        mount(&format!("{}", node.home.path("share").display()), "/share"),
    ];
    let options = format!("--rm --read-only --seccomp --cap-drop CAP_KILL {}", mounts.join(" "));
    let script =
        "head -n 1; echo $$; grep -E '^(CapBnd|NoNewPrivs|Seccomp:)' /proc/self/status; touch /file; unshare -U true
        echo x >/proc/sys/kernel/core_pattern; head -c 1 /dev/vdb
        touch /share/file; chown 12:34 /share/file; echo last words >/dev/termination-log; exit 3";
    let ran = node.run(&options, "one", script).feed(b"fed\n");
    assert_eq!(
        (ran.code, ran.out().as_str()),
        (3, "fed\n1\nCapBnd:\t00000000a80425db\nNoNewPrivs:\t1\nSeccomp:\t2\n"),
        "{}",
        ran.err
    );
    assert_eq!(
        (ran.err.matches("Read-only file").count(), ran.err.matches("not permitted").count()),
        (2, 2),
        "{}",
        ran.err
    );
    assert_eq!(fs::read_to_string(message).unwrap(), "last words\n");
    let file = node.home.path("share/file").metadata().unwrap();
    assert_eq!((file.uid(), file.gid()), (12, 34));

    let script = "cat /sys/fs/cgroup/memory.max; exec dd if=/dev/zero of=/dev/null bs=1G count=1";
    let hog = node.run("--rm --memory-limit 67108864", "hog", script).run();
    assert_eq!((hog.code, hog.out().as_str()), (137, "67108864\n"), "{}", hog.err);
    for (options, name) in [("--net-host", "hostNetwork"), ("--device /dev/null", "device /dev/null")] {
        let refused = node.run(&format!("--rm {options}"), "refused", "true").run();
        assert!(refused.err.contains(name), "{}", refused.err);
    }

    let disks = || node.home.shell("containerd-shim-berth-v2 collect && berth images -q").ok().lines().count();
    assert_eq!(disks(), 1);
    node.ok(&format!("images rm --sync {IMAGE}"));
    eventually("the image's disk is collected", || disks() == 0);
    node.assert_nothing_left();
}

#[test]
fn a_pods_containers_share_its_network_and_get_current_copies() {
    let node = Node::new();
    node.start_pod();
    let settings = node.home.write("kubernetes.io~configmap/settings/colour", "red");
    let mount =
        format!("--mount type=bind,src={},dst=/settings,options=rbind:ro", settings.parent().unwrap().display());
    node.run(&format!("-d --null-io {IN_POD}"), "server", "sleep 1000").run().ok();
    let inner = node.home.write("kubernetes.io~secret/login/password", "!");
    let mount = format!(
        "{mount} --mount type=bind,src={},dst=/settings/login,options=rbind:ro",
        inner.parent().unwrap().display()
    );
    node.run(&format!("-d --null-io {IN_POD} {mount}"), "client", "sleep 1000").run().ok();
    assert_eq!(node.home.ok("ps -q").lines().count(), 2);
    assert_eq!(node.home.json("stats default-client")["from_template"], engine() == "kvm");
    node.home.run("snapshot --disk-only default-server saved").refused(&["pod"]);

    let fetch = |url: &str| node.in_pod(&format!("curl -sS {url}"));
    assert_eq!(fetch(POD_ADDRESS).code, 7);
    let serve = r"mkdir /tmp/cgi-bin; printf '#!/bin/sh\necho; echo $REMOTE_ADDR' >/tmp/cgi-bin/peer; chmod +x /tmp/cgi-bin/peer
        httpd -p 0.0.0.0:80 -h /tmp; httpd -p 127.0.0.1:81 -h /tmp; ip address show eth0";
    assert!(node.exec("server", serve).ok().contains(&format!("inet {POD_ADDRESS}/")));
    eventually("the ports are published", || fetch("127.0.0.1:81").code == 0 && fetch(POD_ADDRESS).code == 0);
    assert_eq!(fetch(&format!("{POD_ADDRESS}:81")).code, 7);
    node.in_pod("ip address add 10.244.9.9 dev lo").ok();
    assert_eq!(fetch(&format!("--interface 10.244.9.9 {POD_ADDRESS}/cgi-bin/peer")).ok(), "10.244.9.9\n");
    for id in ["client", "server"] {
        let both = format!("wget -qO- 127.0.0.1:81/cgi-bin/peer {POD_ADDRESS}/cgi-bin/peer; ! nc 127.0.0.1 82");
        assert_eq!(node.exec(id, &both).ok(), format!("127.0.0.1\n{POD_ADDRESS}\n"));
    }
    node.exec("server", "httpd -p [::]:83 -h /tmp").ok();
    node.in_pod("ip address add fd00::9 dev lo").ok();
    eventually("both families are published", || fetch(&format!("{POD_ADDRESS}:83")).code == 0);
    assert_eq!(fetch("--interface fd00::9 -g http://[fd00::2]:83/cgi-bin/peer").ok(), "[fd00::9]\n");
    assert_eq!(node.exec("client", "wget -qO- http://[::1]:83/cgi-bin/peer").ok(), "[::1]\n");
    node.home.write("echo.c", UDP_ECHO);
    node.home.shell("cc -static -o echo echo.c && berth cp echo default-server:/echo").ok();
    node.exec("server", "/echo").ok();
    eventually("UDP is published", || node.in_pod("ss -Hlun").ok().contains(":5000"));
    let datagram = format!("bash -c 'exec 3<>/dev/udp/{POD_ADDRESS}/5000; echo hello >&3; head -c 5 <&3'");
    assert_eq!(node.in_pod(&datagram).ok(), "hello");
    eventually("UDP is closed", || !node.in_pod("ss -Hlun").ok().contains(":5000"));
    node.exec("server", "killall httpd").ok();
    eventually("the ports are closed", || fetch(POD_ADDRESS).code == 7);

    assert_eq!(node.exec("client", "cat /settings/colour /settings/login/*; ! touch /settings/new").ok(), "red!");
    fs::write(settings, "blue").unwrap();
    eventually("the copy is current", || node.exec("client", "cat /settings/colour").ok() == "blue");
    assert!(node.ok("task metrics client").contains("memory.usage_in_bytes"));
    node.remove_all("client server pod");
}

#[test]
fn a_container_outlives_containerd_and_fails_with_its_vmm() {
    let mut node = Node::new();
    node.start_pod();
    let script = "until [ -e /go ]; do sleep .1; done; seq 30000; exit 5";
    node.run(&format!("-d {IN_POD}"), "talker", script).run().ok();
    node.run("-d --null-io", "victim", "sleep 1000").run().ok();
    node.containerd.signal(Signal::SIGKILL);
    node.containerd.0.wait().unwrap();
    node.home.ok("exec -d default-talker touch /go");
    node.home.run("wait default-talker");
    node.containerd = Node::start_containerd(&node.home);
    let attached = node.ctr("task attach talker").run();
    assert_eq!((attached.code, attached.out() == seq(30000)), (5, true), "{}", attached.err);

    signal(node.home.json("inspect default-victim")["vmm_pid"].as_i64().unwrap(), Signal::SIGKILL);
    eventually("the task has stopped", || node.ok("task list").contains("STOPPED"));
    assert!(node.ctr("task delete victim").run().err.contains("137"));
    node.remove_all("pod");
}

#[test]
fn a_guest_that_hangs_is_ended_and_one_that_containerd_has_forgotten_is_collected() {
    let node = Node::new();
    for id in ["hung", "forgotten"] {
        node.run("-d --null-io", id, "sleep 1000").run().ok();
    }
    node.home.ok("pause default-hung");
    node.ok("task kill --signal KILL hung");
    eventually("the task has stopped", || node.ok("task list").contains("STOPPED"));
    node.ok("task delete hung");

    // All that a reboot does.
    let Node { containerd, home } = node;
    drop(containerd);
    let bundle = "/run/containerd/io.containerd.runtime.v2.task/default/forgotten";
    home.shell(&format!("for p in /proc/[0-9]*; do [ ! $p/cwd -ef {bundle} ] || kill -9 ${{p#/proc/}}; done")).ok();
    home.ok("stop default-forgotten --time 0");
    home.shell(&format!("containerd-shim-berth-v2 collect; berth inspect default-forgotten && rm -r {bundle}")).ok();
    home.shell("containerd-shim-berth-v2 collect").ok();
    home.assert_nothing_left();
}
