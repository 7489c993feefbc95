"""Bare Firecracker on berth's kernel, with guest.c as its whole guest."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

TRANSFER = 64 << 20
ZEROS = bytes(TRANSFER)
MOUNT = """/bin/busybox --install -s /bin && mkdir -p /dev /proc /mnt && mount -t proc proc /proc &&
    mount -t devtmpfs dev /dev && mkdir /dev/shm && mount -t ext4 -o noatime,noinit_itable /dev/vda /mnt"""


def request(peer: socket.socket, kind: bytes) -> None:
    """One request to guest.c, wherever it runs."""
    with peer:
        peer.sendall(kind)
        if kind == b"r":
            peer.sendall(ZEROS)
        left, buffer = TRANSFER + 1 if kind == b"w" else 1, bytearray(1 << 20 if kind == b"w" else 1)
        while left:
            count = peer.recv_into(buffer)
            assert count, f"the guest hung up on {kind!r}"
            left -= count


def shell(peer: socket.socket, script: str) -> None:
    request(peer, b"s" + script.encode() + b"\0")


class Floor:
    def __init__(self, mib: int = 256, disk: bool = False, wrapper: Sequence[str] = ()) -> None:
        self.mib, self.disk, self.wrapper = mib, disk, wrapper
        self.api_path = f"api{id(self)}"

    def launch(self, *flags: str) -> None:
        for stale in (self.api_path, "vsock"):
            Path(stale).unlink(missing_ok=True)
        command = [*self.wrapper, "firecracker", "--api-sock", self.api_path, "--no-seccomp", "--level", "error", *flags]
        self.vm = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)

    def api(self, method: str, path: str, body: dict[str, object]) -> None:
        with socket.socket(socket.AF_UNIX) as peer:
            # Firecracker does not say when it listens.
            while peer.connect_ex(self.api_path):
                if self.vm.poll() is not None:
                    raise RuntimeError("Firecracker has exited")
                time.sleep(0.0005)
            text = json.dumps(body)
            peer.sendall(f"{method} {path} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
            assert b" 204" in peer.recv(4096)[:16]

    def connect(self) -> socket.socket:
        peer = socket.socket(socket.AF_UNIX)
        peer.connect("vsock")
        peer.sendall(b"CONNECT 5000\n")
        assert peer.recv(32).startswith(b"OK")
        return peer

    def ask(self, kind: bytes) -> None:
        request(self.connect(), kind)

    def shell(self, script: str) -> None:
        # Its guest has no console, and so its sockets have the numbers of the standard streams.
        shell(self.connect(), f"exec </dev/null >/dev/null 2>&1; {script}")

    def boot(self) -> None:
        boot = {"kernel_image_path": "vmlinux", "initrd_path": "initrd", "boot_args": "quiet reboot=k panic=-1 8250.nr_uarts=0"}
        machine = {"vcpu_count": 1, "mem_size_mib": self.mib}
        vsock = {"guest_cid": 3, "uds_path": "vsock"}
        drives = []
        if self.disk:
            subprocess.run("mke2fs -q -F -t ext4 -b 4096 -d disk floor.ext4 1G".split(), stdout=subprocess.DEVNULL, check=True)
            drives.append({"drive_id": "disk", "path_on_host": "floor.ext4", "is_root_device": False, "cache_type": "Writeback"})
        Path("vm.json").write_text(json.dumps({"boot-source": boot, "drives": drives, "vsock": vsock, "machine-config": machine}))
        Path("vsock_5000").unlink(missing_ok=True)
        with socket.create_server("vsock_5000", family=socket.AF_UNIX) as announcements:
            self.launch("--config-file", "vm.json")
            announcements.settimeout(60)
            announcements.accept()[0].close()
        self.ask(b"x")
        if self.disk:
            shell(self.connect(), MOUNT)

    def save(self) -> None:
        self.api("PATCH", "/vm", {"state": "Paused"})
        self.api("PUT", "/snapshot/create", {"snapshot_path": "state", "mem_file_path": "memory"})

    def restore(self) -> None:
        self.launch()
        self.api("PUT", "/snapshot/load", {"snapshot_path": "state", "mem_file_path": "memory", "resume_vm": True})
        self.ask(b"x")

    def end(self) -> None:
        os.killpg(self.vm.pid, signal.SIGKILL)
        self.vm.wait()
