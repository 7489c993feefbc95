"""The same work in a sandbox and in the floor's guest, on a host whose every flush takes 5 ms."""

import subprocess
from functools import partial

from floor import Floor, shell
from relays import exec_p99, serve_in_guest
from samples import Samples, finish, run, started

SLOW_FLUSHES = [
    *("strace", "--follow-forks", "--seccomp-bpf", "--output=/dev/null"),
    *("--trace=fsync,fdatasync", "--inject=fsync,fdatasync:delay_enter=5ms"),
]
FLUSH = "dd if=/dev/zero of=/mnt/log bs=4k count=1 conv=fsync,notrunc"
COMPILE = "chroot /mnt/compiler /cc1 -quiet -O2 -fpreprocessed guest.i -o guest.s"
# Each with what comes before it, untimed.
JOBS = {
    "write": ("rm -f /mnt/file; sync", "dd if=/dev/zero of=/mnt/file bs=1M count=64 conv=fsync"),
    "read": ("echo 3 >/proc/sys/vm/drop_caches", "dd if=/mnt/file of=/dev/null bs=1M"),
    "fsync": ("sync", f"for _ in $(seq 50); do {FLUSH} || exit; done"),
    "compile": ("echo 3 >/proc/sys/vm/drop_caches", COMPILE),
}
TOUCH = "dd if=/dev/zero of=/dev/null bs=256M count=1"


def work(samples: Samples) -> None:
    tracer = started(*SLOW_FLUSHES, *"berth create --name s -p 0:5000 --cpus 1 -m 512M builtin".split())
    connect = serve_in_guest()
    floor = Floor(mib=512, disk=True, wrapper=SLOW_FLUSHES)
    floor.boot()

    def in_sandbox(script: str) -> None:
        shell(connect(), f"exec >/dev/null 2>&1; {script}")

    # This also pays for what Linux sets up at a guest's first TCP connection.
    in_sandbox("mkdir -p /mnt")
    guests = {"floor ": floor.shell, "": in_sandbox}
    # Memory is fresh only once.
    for prefix, guest in guests.items():
        samples.time(f"{prefix}touch", partial(guest, TOUCH))
    run("berth cp disk/compiler s:/mnt/compiler")
    for _ in samples.rounds():
        for name, (preparation, job) in JOBS.items():
            for prefix, guest in guests.items():
                guest(preparation)
                samples.time(prefix + name, partial(guest, job))
    floor.end()

    endless = ["berth", "exec", "--on-disconnect", "kill", "s", "sh", "-c", f"while {FLUSH}; do :; done"]
    samples.values["quiet disk p99"].append(exec_p99())
    with subprocess.Popen(endless, stderr=subprocess.DEVNULL) as flusher:
        samples.values["fsync p99"].append(exec_p99())
        flusher.kill()
    run("berth rm -f s")
    finish(tracer)
