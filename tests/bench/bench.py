"""Measures berth beside its peers, turn by turn, and prints a table. `scripts/bench` runs it in a prepared folder."""

import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from floor import TRANSFER, ZEROS, Floor, request

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "5"))
SANDBOXES = int(os.environ.get("BENCH_SANDBOXES", "100"))
SHAPE = "--cpus 1 -m 256M"
MIB = TRANSFER >> 20
PEER = os.environ.get("MSB")

# Each with its unit, berth's samples, the samples that it is compared with, and the target for their ratio.
ROWS = [
    ("Cold boot to first exec", "ms", "cold", "floor boot", "<= 1.25"),
    ("From a template to first exec", "ms", "template", "floor restore", "<= 1.5"),
    ("Exec round trip, library", "ms", "exec", "floor exec", "<= 1.5"),
    ("`berth exec s true`", "ms", "cli exec", "msb exec", "<= 0.2"),
    ("`berth run builtin true`", "ms", "cli run", "msb run", "<= 0.1"),
    ("Forwarded TCP in", "MiB/s", "forward r", "floor r", ">= 1"),
    ("Forwarded TCP out", "MiB/s", "forward w", "floor w", ">= 1"),
    ("Exec stream in", "MiB/s", "stream r", "floor r", ">= 0.7"),
    ("Exec stream out", "MiB/s", "stream w", "floor w", ">= 0.7"),
    ("SSH out", "MiB/s", "ssh", "floor w", ""),
    ("Egress in", "MiB/s", "egress", "floor r", ""),
    ("p99 of an exec beside a bulk stream", "ms", "busy p99", "idle p99", "<= 3"),
    (f"Start of idle sandbox {SANDBOXES}", "ms", "last starts", "first starts", "<= 1.5"),
]
samples: defaultdict[str, list[float]] = defaultdict(list)
counts: dict[str, object] = {}


def run(line: str, data: bytes = b"") -> bytes:
    return subprocess.run(line.split(), input=data, stdout=subprocess.PIPE, check=True).stdout


def seconds(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def time_ms(name: str, action: Callable[[], object]) -> None:
    samples[name].append(seconds(action) * 1e3)


def first_output(name: str, line: str) -> None:
    """Until the command's output arrives. Taking the VM down is left out, as it is for the floor."""
    began = time.monotonic()
    with subprocess.Popen(line.split(), stdout=subprocess.PIPE) as client:
        assert client.stdout and client.stdout.read(1)
        samples[name].append((time.monotonic() - began) * 1e3)


def execs(count: int) -> list[float]:
    return [float(word) * 1e3 for word in run(f"time-execs s {count}").split()]


def costs(name: str, units: int, action: Callable[[], object]) -> None:
    before = json.loads(run("berth stats --json s"))["machine"]
    action()
    after = json.loads(run("berth stats --json s"))["machine"]
    counts[name] = {key: round((after[key] - before[key]) / units, 1) for key in after if key != "vsock_connections"}


def starts(floor: Floor) -> None:
    run(f"berth run {SHAPE} builtin true")
    floor.boot()
    floor.save()
    floor.end()
    for _ in range(ROUNDS):
        time_ms("floor boot", floor.boot)
        floor.end()
        first_output("cold", f"berth run --cold {SHAPE} builtin echo")
        time_ms("floor restore", floor.restore)
        floor.end()
        first_output("template", f"berth run {SHAPE} builtin echo")


def stream(name: str, command: str, data: bytes) -> None:
    """From the command's first byte, so that starting it is left out."""
    with subprocess.Popen([*command.split()[:-1], f"echo; exec {command.split()[-1].replace('+', ' ')}"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as client:
        assert client.stdin and client.stdout and client.stdout.read(1)
        began, buffer = time.monotonic(), bytearray(1 << 20)
        with open(client.stdin.fileno(), "wb", closefd=False) as sink:
            sink.write(data)
        client.stdin.close()
        while client.stdout.readinto(buffer):
            pass
        samples[name].append(MIB / (time.monotonic() - began))
    assert client.returncode == 0


def relays(floor: Floor) -> None:
    source = socket.create_server(("127.0.0.1", 0))
    port = source.getsockname()[1]
    run(f"berth create --name s --cold -p 0:5000 --allow host.berth.internal:{port} {SHAPE} builtin")
    counts["per boot"] = json.loads(run("berth stats --json s"))["machine"]
    run("berth cp init s:/serve")
    with subprocess.Popen("berth exec s /serve".split(), stdout=subprocess.PIPE) as server:
        assert server.stdout and server.stdout.read(1)
        server.kill()
    host, published = json.loads(run("berth inspect --json s"))["ports"][0]["host"].split(":")

    def forward(kind: bytes) -> None:
        request(socket.create_connection((host, int(published))), kind)

    def feed_egress() -> None:
        with source.accept()[0] as peer:
            peer.sendall(ZEROS)

    produce = f"dd+if=/dev/zero+bs=64k+count={MIB * 16}+status=none"
    floor.boot()
    for _ in range(ROUNDS):
        for _ in range(20):
            time_ms("floor exec", lambda: floor.ask(b"x"))
        samples["exec"] += execs(20)
        for kind in (b"r", b"w"):
            samples[f"floor {kind.decode()}"].append(MIB / seconds(lambda: floor.ask(kind)))
            samples[f"forward {kind.decode()}"].append(MIB / seconds(lambda: forward(kind)))
        stream("stream r", "berth exec -i s sh -c dd+of=/dev/null+bs=64k+status=none", ZEROS)
        stream("stream w", f"berth exec s sh -c {produce}", b"")
    floor.end()
    stream("ssh", f"berth ssh s {produce}", b"")
    threading.Thread(target=feed_egress).start()
    stream("egress", f"berth exec s sh -c nc+host.berth.internal+{port}+>/dev/null", b"")
    costs("per exec", 100, lambda: samples["exec"].extend(execs(100)))
    costs("per MiB in", MIB, lambda: forward(b"r"))
    costs("per MiB out", MIB, lambda: forward(b"w"))
    with subprocess.Popen("berth exec --on-disconnect kill s dd if=/dev/zero bs=64k".split(), stdout=subprocess.DEVNULL) as bulk:
        samples["busy p99"].append(statistics.quantiles(execs(100), n=100, method="inclusive")[-1])
        bulk.kill()
    samples["idle p99"].append(statistics.quantiles(samples["exec"], n=100, method="inclusive")[-1])


def whole_processes() -> None:
    if PEER:
        run(f"{PEER} create --name s --no-net {SHAPE} ./rootfs")
    for _ in range(min(ROUNDS, 3)):
        time_ms("cli exec", lambda: run("berth exec s true"))
        time_ms("cli run", lambda: run(f"berth run {SHAPE} builtin true"))
        if PEER:
            time_ms("msb exec", lambda: run(f"{PEER} exec s -- true"))
            time_ms("msb run", lambda: run(f"{PEER} run --no-net {SHAPE} ./rootfs -- true"))
    if PEER:
        run(f"{PEER} stop s")


def pss_without_guest_ram(pid: int) -> int:
    total, counted = 0, True
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        if "-" in line.split()[0]:
            counted = not line.endswith("/memory")
        elif line.startswith("Pss:"):
            pss = int(line.split()[1])
        # Guest RAM is the snapshot's mapping, and the one that asks for huge pages.
        elif line.startswith("VmFlags:") and counted and " hg" not in line:
            total += pss
    return total


def density() -> None:
    run("berth rm -f s")
    for number in range(1, SANDBOXES + 1):
        name = "first starts" if number <= 5 else "last starts" if number > SANDBOXES - 5 else "other starts"
        time_ms(name, lambda: run(f"berth create --name d{number} {SHAPE} builtin"))
        if number == min(20, SANDBOXES):
            states = [json.loads(path.read_text()) for path in Path("home/sandboxes").glob("*/state.json")]
            pids = [state[key] for state in states for key in ("keeper_pid", "vmm_pid")]
            counts["MiB per idle sandbox, guest RAM apart"] = round(sum(map(pss_without_guest_ram, pids)) / 1024 / len(states), 2)

    def ticks() -> int:
        return sum(sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) for pid in pids)

    before = ticks()
    time.sleep(10)
    counts["% of a CPU per idle sandbox"] = round((ticks() - before) / 10 / len(states), 2)


def spread(name: str, unit: str) -> str:
    values = samples[name]
    return f"{statistics.median(values):.1f} {unit} ({min(values):.0f}–{max(values):.0f})" if values else "not run"


def main() -> None:
    floor = Floor(os.environ["FIRECRACKER"], os.environ["BERTH_KERNEL"])
    try:
        starts(floor)
        relays(floor)
        whole_processes()
        if SANDBOXES:
            density()
    finally:
        subprocess.run(["berth", "rm", "-f", "s", *os.listdir("home/sandboxes")], stdout=subprocess.DEVNULL, check=False)
        print("| Measure | berth | Compared with | Ratio | Target |\n|---|---|---|---|---|")
        for title, unit, ours, theirs, target in ROWS:
            ratio = f"{statistics.median(samples[ours]) / statistics.median(samples[theirs]):.2f}" if samples[ours] and samples[theirs] else ""
            print(f"| {title} | {spread(ours, unit)} | {theirs}: {spread(theirs, unit)} | {ratio} | {target} |")
        for name, value in counts.items():
            print(f"{name}: {value}")
        Path(sys.argv[1]).write_text(json.dumps({"samples": samples, "counts": counts}))


main()
