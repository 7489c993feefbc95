"""Execs and transfers in a sandbox that runs."""

import json
import socket
import statistics
import subprocess
import threading
from collections.abc import Callable
from functools import partial

from floor import TRANSFER, ZEROS, Floor, request
from samples import SHAPE, Samples, finish, run, started

MIB = TRANSFER >> 20
PRODUCE = f"dd if=/dev/zero bs=64k count={MIB * 16} status=none"


def serve_in_guest() -> Callable[[], socket.socket]:
    """Starts the floor's guest program in sandbox `s`, and returns what connects to it."""
    run("berth cp init s:/serve")
    with started("berth", "exec", "s", "/serve") as client:
        client.kill()
    host, port = json.loads(run("berth inspect --json s"))["ports"][0]["host"].split(":")
    return partial(socket.create_connection, (host, int(port)))


def execs(count: int) -> list[float]:
    return [float(word) * 1e3 for word in run(f"time-execs s {count} /bin/true").split()]


def exec_p99() -> float:
    return statistics.quantiles(execs(200), n=100, method="inclusive")[-1]


def stream(samples: Samples, name: str, client: str, script: str, data: bytes = b"", expected: int = 0) -> None:
    """From the script's first byte, so that starting it is left out. It waits for a line before it goes on."""
    program = started(*client.split(), f"echo; read line; exec {script}", stdin=subprocess.PIPE)
    buffer = bytearray(1 << 20)

    def pump() -> int:
        assert program.stdin and program.stdout
        with open(program.stdin.fileno(), "wb", closefd=False) as sink:
            sink.write(b"\n")
            sink.write(data)
        program.stdin.close()
        with open(program.stdout.fileno(), "rb", buffering=0, closefd=False) as source:
            return sum(iter(lambda: source.readinto(buffer) or 0, 0))

    if (received := samples.time(name, pump, MIB)) != expected:
        raise RuntimeError(f"{name} gave {received} bytes, and not {expected}")
    finish(program)


def device_counts(samples: Samples, name: str, units: int, action: Callable[[], object]) -> None:
    before = json.loads(run("berth stats --json s"))["machine"]
    action()
    after = json.loads(run("berth stats --json s"))["machine"]
    del after["vsock_connections"]
    samples.counts[name] = {key: round((after[key] - before[key]) / units, 1) for key in after}


def round_trips(samples: Samples, floor: Floor) -> None:
    def floor_command() -> None:
        run("true")
        floor.ask(b"x")

    for _ in samples.rounds(20):
        samples.time("floor exec", lambda: floor.ask(b"x"))
        samples.time("floor command", floor_command)
        samples.time("cli exec", lambda: run("berth exec s true"))
    device_counts(samples, "per exec", 100, lambda: samples.values["exec"].extend(execs(100)))
    samples.values["idle p99"].append(exec_p99())
    endless = "berth exec --on-disconnect kill s dd if=/dev/zero bs=64k"
    with subprocess.Popen(endless.split(), stdout=subprocess.DEVNULL) as bulk:
        samples.values["busy p99"].append(exec_p99())
        bulk.kill()


def transfers(samples: Samples, floor: Floor, source: socket.socket) -> None:
    connect = serve_in_guest()

    def forward(kind: bytes) -> None:
        request(connect(), kind)

    def feed_egress() -> None:
        with source.accept()[0] as guest:
            guest.sendall(ZEROS)

    shell = "berth exec -i s sh -c"
    for _ in samples.rounds():
        for kind in ("r", "w"):
            samples.time(f"floor {kind}", partial(floor.ask, kind.encode()), MIB)
            samples.time(f"forward {kind}", partial(forward, kind.encode()), MIB)
        stream(samples, "stream r", shell, "dd of=/dev/null bs=64k status=none", data=ZEROS)
        stream(samples, "stream w", shell, PRODUCE, expected=TRANSFER)
        stream(samples, "ssh", "berth ssh s", PRODUCE, expected=TRANSFER)
    threading.Thread(target=feed_egress).start()
    stream(samples, "egress", shell, f"nc host.berth.internal {source.getsockname()[1]} >/dev/null")
    device_counts(samples, "per MiB in", MIB, partial(forward, b"r"))
    device_counts(samples, "per MiB out", MIB, partial(forward, b"w"))


def relays(samples: Samples) -> None:
    source = socket.create_server(("127.0.0.1", 0))
    run(f"berth create --name s -p 0:5000 --allow host.berth.internal:{source.getsockname()[1]} {SHAPE} builtin")
    floor = Floor()
    floor.boot()
    transfers(samples, floor, source)
    round_trips(samples, floor)
    floor.end()
    run("berth rm -f s")
