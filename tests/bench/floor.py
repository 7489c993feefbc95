"""Bare Firecracker on berth's kernel, with guest.c as its whole guest."""

import json
import socket
import subprocess
from pathlib import Path

TRANSFER = 32 << 20
ZEROS = bytes(TRANSFER)


def request(peer: socket.socket, kind: bytes) -> None:
    """One request to guest.c, wherever it runs."""
    with peer:
        peer.sendall(kind)
        if kind == b"r":
            peer.sendall(ZEROS)
        left, buffer = TRANSFER + 1 if kind == b"w" else 1, bytearray(1 << 20 if kind == b"w" else 1)
        while left:
            count = peer.recv_into(buffer)
            assert count, "the guest hung up"
            left -= count


class Floor:
    def __init__(self, program: str, kernel: str) -> None:
        self.program = program
        self.announcements = socket.create_server("vsock_5000", family=socket.AF_UNIX)
        boot = {"kernel_image_path": kernel, "initrd_path": "initrd", "boot_args": "quiet reboot=k panic=-1 8250.nr_uarts=0"}
        machine = {"vcpu_count": 1, "mem_size_mib": 256}
        vsock = {"guest_cid": 3, "uds_path": "vsock"}
        Path("vm.json").write_text(json.dumps({"boot-source": boot, "drives": [], "vsock": vsock, "machine-config": machine}))

    def launch(self, *flags: str) -> None:
        for stale in ("api", "vsock"):
            Path(stale).unlink(missing_ok=True)
        command = [self.program, "--api-sock", "api", "--no-seccomp", "--level", "error", *flags]
        self.vm = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def api(self, method: str, path: str, body: dict[str, object]) -> None:
        with socket.socket(socket.AF_UNIX) as peer:
            # Firecracker does not say when it listens.
            while peer.connect_ex("api"):
                try:
                    self.vm.wait(0.005)
                    raise RuntimeError("Firecracker has exited")
                except subprocess.TimeoutExpired:
                    pass
            text = json.dumps(body)
            peer.sendall(f"{method} {path} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
            assert b" 204" in peer.recv(4096)[:16]

    def ask(self, kind: bytes) -> None:
        peer = socket.socket(socket.AF_UNIX)
        peer.connect("vsock")
        peer.sendall(b"CONNECT 5000\n")
        assert peer.recv(32).startswith(b"OK")
        request(peer, kind)

    def boot(self) -> None:
        self.launch("--config-file", "vm.json")
        self.announcements.accept()[0].close()
        self.ask(b"x")

    def save(self) -> None:
        self.api("PATCH", "/vm", {"state": "Paused"})
        self.api("PUT", "/snapshot/create", {"snapshot_path": "state", "mem_file_path": "memory"})

    def restore(self) -> None:
        self.launch()
        self.api("PUT", "/snapshot/load", {"snapshot_path": "state", "mem_file_path": "memory", "resume_vm": True})
        self.ask(b"x")

    def end(self) -> None:
        self.vm.kill()
        self.vm.wait()
