"""kubectl's ways into a container."""

import fcntl
import os
import pty
import struct
import subprocess
import termios
import urllib.request

from kube import IDLE, attempt, container


def test_exec_with_input_and_a_terminal_and_cp(like_runc, tmp_path):
    data = os.urandom(3 << 20)
    (tmp_path / "sent").write_bytes(data)

    def in_terminal(command):
        master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 33, 111, 0, 0))
        with subprocess.Popen(command, stdin=slave, stdout=slave) as client:
            seen = b""
            while b"ready" not in seen:
                seen += os.read(master, 1024)
            os.write(master, b"typed\r")
            while b"end" not in seen:
                seen += os.read(master, 1024)
        return seen.decode().split(), client.returncode

    def scenario(namespace):
        namespace.pod("idle", container(IDLE, env=[{"name": "WORD", "value": "a 'b'"}], workingDir="/tmp"))
        namespace.ready("idle")
        script = 'echo "$WORD" $PWD; cat; echo err >&2; exit 3'
        plain = attempt(*namespace.command("exec", "-i", "idle", "--", "sh", "-c", script), input="fed\n")
        script = 'until [ "$(stty size 2>&1)" = "33 111" ]; do sleep .1; done; echo ready; read x; echo $x end; exit 4'
        terminal = in_terminal(namespace.command("exec", "-it", "idle", "--", "sh", "-c", script))
        namespace.kubectl("cp", tmp_path / "sent", "idle:/tmp/file")
        namespace.kubectl("cp", "idle:/tmp/file", tmp_path / namespace.name)
        assert (tmp_path / namespace.name).read_bytes() == data
        return plain.returncode, plain.stdout, plain.stderr.splitlines()[0], terminal

    assert like_runc(scenario) == (3, "a 'b' /tmp\nfed\n", "err", (["ready", "typed", "typed", "end"], 4))


def test_attach_and_following_logs(like_runc):
    def scenario(namespace):
        namespace.pod("echo", container("echo first; while read x; do echo got $x; done", stdin=True, stdinOnce=True))
        namespace.ready("echo")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(namespace.command("logs", "-f", "echo"), **pipes) as logs:
            first = logs.stdout.readline()
            with subprocess.Popen(namespace.command("attach", "-i", "--quiet", "echo"), **pipes) as attached:
                print("word", file=attached.stdin, flush=True)
                answer = attached.stdout.readline()
                attached.stdin.close()
                attached.stdout.read()
            return first, answer, logs.stdout.read(), namespace.ended("echo")

    assert like_runc(scenario) == ("first\n", "got word\n", "got word\n", (0, "Completed", ""))


def test_port_forward_reaches_a_server_on_loopback(like_runc):
    def scenario(namespace):
        server = container(f"echo page >/tmp/index.html; httpd -p 127.0.0.1:8080 -h /tmp; {IDLE}")
        probe = {"exec": {"command": ["wget", "-qO-", "127.0.0.1:8080"]}, "timeoutSeconds": 30, "periodSeconds": 1}
        namespace.pod("web", {**server, "readinessProbe": probe})
        namespace.ready("web")
        with subprocess.Popen(namespace.command("port-forward", "web", ":8080"), stdout=subprocess.PIPE) as forward:
            try:
                address = forward.stdout.readline().split()[2].decode()
                return urllib.request.urlopen(f"http://{address}").read()
            finally:
                forward.terminate()

    assert like_runc(scenario) == b"page\n"
