"""How long a sandbox takes to start, and a running one to fork."""

import os
from functools import partial
from pathlib import Path

from floor import Floor
from samples import SHAPE, Samples, finish, run, started

LARGE = "--cpus 2 -m 4G"
# No request is made, so nothing is sent to that name.
EXTRAS = {"share": "-v ./share:/share", "volume": "-v data:/data", "secret": "--allow api.test --secret KEY@api.test"}
DIRTY = """dd if=/dev/zero of=/mnt/file bs=1M count=64 conv=fsync status=none &&
    dd if=/dev/urandom of=/dev/shm/touched bs=1M count=128 status=none"""


def first_byte(samples: Samples, name: str, flags: str) -> None:
    finish(samples.time(name, lambda: started("berth", "run", *flags.split(), "builtin", "echo")))


def whole_run(flags: str = SHAPE) -> None:
    run(f"berth run {flags} builtin true")


def starts(samples: Samples) -> None:
    floor = Floor()
    floor.boot()
    floor.save()
    floor.end()
    whole_run()
    for _ in samples.rounds():
        samples.time("floor boot", floor.boot)
        floor.end()
        first_byte(samples, "cold", f"--cold {SHAPE}")
        samples.time("floor restore", floor.restore)
        floor.end()
        first_byte(samples, "template", SHAPE)
        samples.time("cli run", whole_run)

    def restore_twenty() -> None:
        for _ in range(20):
            floor.restore()
            floor.end()

    def run_twenty() -> None:
        for _ in range(20):
            whole_run()

    samples.time("floor 20 runs", restore_twenty)
    samples.time("20 runs", run_twenty)


def shapes(samples: Samples) -> None:
    Path("share").mkdir()
    os.environ["KEY"] = "the value of a secret"
    for flags in [LARGE, *(f"{SHAPE} {extra}" for extra in EXTRAS.values())]:
        whole_run(flags)
    for _ in samples.rounds():
        for name, extra in EXTRAS.items():
            samples.time(f"run with a {name}", partial(whole_run, f"{SHAPE} {extra}"))
        first_byte(samples, "large template", LARGE)
        first_byte(samples, "large cold", f"--cold {LARGE}")


def forks(samples: Samples) -> None:
    run("berth create --name s --cpus 1 -m 512M builtin")
    finish(started("berth", "exec", "s", "sh", "-c", f"mkdir -p /mnt && {DIRTY} && echo"))
    floor, copy = Floor(mib=512, disk=True), Floor()
    floor.boot()
    floor.shell(DIRTY)

    def fork_floor() -> None:
        floor.save()
        copy.restore()

    def fork() -> None:
        run("berth fork s copy")
        run("berth exec copy true")

    for _ in samples.rounds():
        samples.time("floor fork", fork_floor)
        copy.end()
        samples.time("fork", fork)
        run("berth rm -f copy")
    floor.end()
    run("berth rm -f s")


def peer(samples: Samples) -> None:
    if not Path("bin/msb").exists():
        return
    run(f"msb create --name s --no-net {SHAPE} ./rootfs")
    for _ in range(3):
        samples.time("msb exec", lambda: run("msb exec s -- true"))
        samples.time("msb run", lambda: run(f"msb run --no-net {SHAPE} ./rootfs -- true"))
    run("msb stop s")
