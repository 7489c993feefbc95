"""The same work in a sandbox and in the floor's guest, on a host whose every flush takes 5 ms."""

import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
FORGET = "sync; echo 3 >/proc/sys/vm/drop_caches"
WRITE = "dd if=/dev/zero of=/mnt/file bs=1M count=64 conv=fsync"
# Each with what comes before it, untimed.
READING = {"read": (FORGET, "dd if=/mnt/file of=/dev/null bs=1M"), "compile": (FORGET, COMPILE)}
FLUSHING = {
    "write": ("rm -f /mnt/file; sync", WRITE),
    "fsync": ("sync", f"for _ in $(seq 50); do {FLUSH} || exit; done"),
}
TOUCH = "dd if=/dev/zero of=/dev/null bs=256M count=1"

# What runs a script in each guest, by the prefix of its samples.
Guests = dict[str, Callable[[str], None]]


@contextmanager
def both_guests(wrapper: Sequence[str]) -> Iterator[Guests]:
    creation = started(*wrapper, *"berth create --name s -p 0:5000 --cpus 1 -m 512M builtin".split())
    connect = serve_in_guest()
    floor = Floor(mib=512, disk=True, wrapper=wrapper)
    floor.boot()

    def in_sandbox(script: str) -> None:
        shell(connect(), f"exec >/dev/null 2>&1; {script}")

    # This also pays for what Linux sets up at a guest's first TCP connection.
    in_sandbox("mkdir -p /mnt")
    yield {"floor ": floor.shell, "": in_sandbox}
    floor.end()
    run("berth rm -f s")
    finish(creation)


def time_jobs(samples: Samples, guests: Guests, jobs: dict[str, tuple[str, str]]) -> None:
    for _ in samples.rounds():
        for name, (preparation, job) in jobs.items():
            for prefix, guest in guests.items():
                guest(preparation)
                samples.time(prefix + name, partial(guest, job))


def execs_beside_flushes(samples: Samples) -> None:
    endless = ["berth", "exec", "--on-disconnect", "kill", "s", "sh", "-c", f"while {FLUSH}; do :; done"]
    samples.values["quiet disk p99"].append(exec_p99())
    with subprocess.Popen(endless, stderr=subprocess.DEVNULL) as flusher:
        samples.values["fsync p99"].append(exec_p99())
        flusher.kill()


def work(samples: Samples) -> None:
    # strace slows other system calls too, so work that does not flush goes without it.
    with both_guests([]) as guests:
        for prefix, guest in guests.items():
            # Memory is fresh only once.
            samples.time(f"{prefix}touch", partial(guest, TOUCH))
            guest(WRITE)
        run("berth cp disk/compiler s:/mnt/compiler")
        time_jobs(samples, guests, READING)
    with both_guests(SLOW_FLUSHES) as guests:
        time_jobs(samples, guests, FLUSHING)
        execs_beside_flushes(samples)
