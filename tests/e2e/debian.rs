//! Real tools, in the Debian image that `scripts/debian-image` makes.

use std::io::{Read, Write};

use serde_json::json;

use crate::harness::*;
use crate::layers::{Layer, assert_like_umoci, layout};
use crate::network::{RESOLVERS, resolvers};
use crate::ports::MAKE_TREE;
use crate::ssh::configure;

/// `cap_dac_override,cap_fowner=ep`, whose mask is the byte of a newline.
pub const CAPABILITY: [u8; 20] = [1, 0, 0, 2, b'\n', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

pub fn debian(options: &str) -> Home {
    let home = Home::new();
    private_network(&home);
    let tree = std::fs::read(std::env::var("BERTH_TEST_DEBIAN").expect("scripts/test sets BERTH_TEST_DEBIAN")).unwrap();
    let extras = Layer::new()
        .xattr("security.capability", &CAPABILITY)
        .file("usr/bin/busybox", std::fs::read("/bin/busybox").unwrap());
    layout(&home, "debian", &[tree, extras.tar()], json!({}), <[u8]>::to_vec);
    home.shell("mkdir share").ok();
    home.berth(&format!("create --name s -m 1G {options} oci:debian")).env("BERTH_RESOLVERS", RESOLVERS).run().ok();
    configure(&home);
    home
}

#[test]
fn every_ssh_tool_round_trips_a_tree() {
    let home = debian("");
    home.shell(MAKE_TREE).ok();
    let script = r#"export RSYNC_RSH="ssh -F $PWD/ssh.conf" GIT_SSH_COMMAND="ssh -F $PWD/ssh.conf"
        rsync -a tree s.berth:/; rsync -a s.berth:/tree/ by-rsync; diff -r --no-dereference tree by-rsync
        rm tree/link tree/odd*
        for flag in -s -O; do scp -F ssh.conf $flag -rp tree s.berth:/t$flag; scp -F ssh.conf $flag -rp s.berth:/t$flag t$flag; diff -r tree t$flag; done
        printf 'put -r tree /f\nrename /f /g\nget -r /g by-sftp\nln -s /g /l\nrm /l\n' | sftp -F ssh.conf -b - s.berth >&2; diff -r tree by-sftp
        stat -c '%a %Y' t-s/sub/data
        ssh -F ssh.conf s.berth git init -q --bare -b main /repo
        cd tree; git init -q -b main; git add .; git -c user.name=t -c user.email=t@t commit -qm t; git push -q s.berth:/repo main
        cd ..; git clone -q s.berth:/repo by-git; diff -r -x .git -x empty tree by-git
        ssh-agent sh -c 'ssh-add -q home/ssh/id_ed25519; ssh -F ssh.conf -A s.berth ssh-add -l' | grep -c ED25519"#;
    assert_eq!(home.shell(script).ok(), "604 1000000000\n1\n");
    let paramiko = r#"
import os, paramiko, socket, subprocess, threading
client = paramiko.SSHClient()
client.load_host_keys('home/ssh/s.berth')
proxy = paramiko.ProxyCommand(paramiko.SSHConfig.from_path('ssh.conf').lookup('s.berth')['proxycommand'].replace('%n', 's.berth'))
client.connect('s.berth', username='berth', key_filename='home/ssh/id_ed25519', sock=proxy)
_, out, err = client.exec_command('echo out; echo err >&2; exit 4')
print(out.read(), err.read(), out.channel.recv_exit_status())
_, out, _ = client.exec_command('trap "exit 9" USR1; echo; while :; do sleep 0.1; done')
out.readline()
request = paramiko.Message()
request.add_byte(paramiko.common.cMSG_CHANNEL_REQUEST).add_int(out.channel.remote_chanid).add_string('signal').add_boolean(False).add_string('USR1')
client.get_transport()._send_user_message(request)
assert out.channel.recv_exit_status() == 9
client.open_sftp().put('tree/hard', '/up')
print(client.open_sftp().open('/up').read() == open('tree/hard', 'rb').read())

server = socket.create_server('there.sock', family=socket.AF_UNIX)
threading.Thread(target=lambda: server.accept()[0].sendall(b'unix'), daemon=True).start()
ssh = subprocess.Popen(['ssh', '-F', 'ssh.conf', '-R', '/guest.sock:' + os.path.abspath('there.sock'), '-L', './here.sock:/guest.sock', 's.berth', 'echo; cat'], stdin=-1, stdout=-1)
ssh.stdout.readline()
here = socket.socket(socket.AF_UNIX)
here.connect('here.sock')
print(here.recv(9), flush=True)
ssh.kill()
os._exit(0)"#;
    assert_eq!(
        home.tool("/usr/bin/python3").args(["-c", paramiko]).run().ok(),
        "b'out\\n' b'err\\n' 4\nTrue\nb'unix'\n"
    );
    assert!(home.shell("ssh -v -F ssh.conf s.berth 'kill -USR2 $$'").err.contains("exit-signal"));

    // The guest ends its direction first, and still hears the answer.
    home.serve(7, r#"python3 -c "import socket; c = socket.create_server(('', 7)).accept()[0]; c.sendall(bytes(1 << 20)); c.shutdown(1); open('/heard', 'wb').write(c.recv(9))""#);
    let (_forwarder, address) = home.forward(7);
    let mut stream = std::net::TcpStream::connect(address).unwrap();
    assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), 1 << 20);
    stream.write_all(b"late").unwrap();
    eventually("the answer arrives", || home.guest("cat /heard").out() == "late");
}

#[test]
fn package_tools_and_a_compiler_work_over_the_network_and_a_share() {
    let home = debian("--net public -v share:/share");
    let _names = resolvers();
    let set_up = r#"umask 022; mkdir -p www/simple/demo pkg/DEBIAN pkg/opt whl/demo-1.dist-info; echo page >www/index.html
        printf 'Package: demo\nVersion: 1\nArchitecture: all\nMaintainer: t\nDescription: t\n' >pkg/DEBIAN/control; echo apt >pkg/opt/demo
        dpkg-deb -b pkg www/demo.deb
        { cat pkg/DEBIAN/control; echo Filename: demo.deb; echo Size: $(wc -c <www/demo.deb); echo SHA256: $(sha256sum <www/demo.deb | cut -c -64); } >www/Packages
        cd whl; echo 'print("pip")' >demo.py; printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1\n' >demo-1.dist-info/METADATA; touch demo-1.dist-info/RECORD
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >demo-1.dist-info/WHEEL; python3 -m zipfile -c ../www/simple/demo/demo-1-py3-none-any.whl *
        git init -q; git add .; git -c user.name=t -c user.email=t@t commit -qm t; git clone -q --bare . ../www/repo; git -C ../www/repo update-server-info
        echo 'int puts(const char *); int main(void) { puts("gcc"); }' >../share/main.c"#;
    home.shell(set_up).ok();
    let _server = home.tool("sh").args(["-c", "exec python3 -m http.server -d www 80 2>/dev/null"]).start();
    eventually("the server listens", || std::net::TcpStream::connect("127.0.0.1:80").is_ok());
    let script = "set -e; curl -sS big.test; git clone -q http://site.test/repo /repo; cat /repo/demo.py
        pip install -q --no-compile --disable-pip-version-check --target /lib/demo --trusted-host site.test -i http://site.test/simple demo; python3 /lib/demo/demo.py
        echo 'deb [trusted=yes] http://site.test ./' >/etc/apt/sources.list; apt-get -qq update >&2; apt-get -qq install demo >&2; cat /opt/demo
        cd /share; gcc main.c; ./a.out; getcap /usr/bin/busybox";
    assert_eq!(
        home.guest(script).ok(),
        "page\nprint(\"pip\")\npip\napt\ngcc\n/usr/bin/busybox cap_dac_override,cap_fowner=ep\n"
    );

    // A server that never accepts, so that every connection stays open.
    let listener = berth_runtime::accept::listen_tcp("0.0.0.0:9".parse().unwrap()).unwrap();
    let flood = "import socket, time
udp = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(2000): udp.sendto(b'ok\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\1a\\4test\\0\\0\\1\\0\\1', ('192.168.127.1', 53))
held = []
try:
    while True: held.append(socket.create_connection(('93.184.216.1', 9)))
except ConnectionRefusedError: print(len(held), flush=True); time.sleep(999)";
    let mut flooder = home.berth("exec s python3 -c").arg(flood).start();
    let Ok(held) = flooder.line().parse() else { panic!("{:?}", flooder.finish()) };
    assert!((500..=1024).contains(&held));
    home.lists("channels -a s", json!({ "kind": "egress", "reason": "limit" }));

    // The agent, too, takes connections again after it has had no descriptors.
    let starve = "import resource as r, time; old = r.prlimit(1, 7); r.prlimit(1, 7, (0, old[1])); print(flush=True); time.sleep(2); r.prlimit(1, 7, old)";
    let mut starver = home.berth("exec s python3 -c").arg(starve).start();
    starver.line();
    assert_eq!(home.ok("exec s echo alive"), "alive\n");
    drop(listener);
}

#[test]
fn the_guest_sees_the_tree_that_umoci_unpacks() {
    let folders = if setting("BERTH_SOAK") == Some(1) { "usr var root opt" } else { "usr/bin usr/sbin var" };
    assert_like_umoci(&debian(""), "debian", folders);
}

/// It needs an idle host: `test_sendall_interrupted` hangs if its one-second alarm comes before its send begins.
#[test]
#[ignore = "takes many minutes; scripts/soak runs it"]
fn cpythons_own_tests_pass() {
    let ran = debian("--cpus 2")
        .run("exec s python3 -m test -j2 -W --timeout 1500 test_os test_subprocess test_signal test_socket test_pty");
    assert!(ran.ok().contains("SUCCESS"));
}
