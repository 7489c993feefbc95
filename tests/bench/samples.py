"""Times actions, and keeps what was measured."""

import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

COUNTED = bool(os.environ.get("LAB_COUNTED"))
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3" if COUNTED else "5"))
SHAPE = "--cpus 1 -m 256M"
# `scripts/bench` mounts the lab's tracer here. That of a real host is left alone.
TRACER = Path("tracer")
# What the last action left running must not be charged to the next.
SETTLING_SECONDS = 0.3


def run(line: str) -> bytes:
    return subprocess.run(line.split(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True).stdout


def started(*words: str, stdin: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
    """A program that has written its first byte."""
    program = subprocess.Popen(words, stdin=stdin, stdout=subprocess.PIPE, bufsize=0)
    if program.stdout is None or not program.stdout.read(1):
        raise RuntimeError(f"{words} wrote nothing")
    return program


def finish(program: subprocess.Popen[bytes]) -> None:
    if program.wait() != 0:
        raise subprocess.CalledProcessError(program.returncode, program.args)


def figure(table: Path, key: str) -> int:
    words = table.read_text().split()
    return int(words[words.index(key) + 1])


@dataclass(frozen=True)
class Cost:
    """Exits to KVM, and page faults on the host, those for a guest's memory among them."""

    exits: int
    faults: int

    @staticmethod
    def so_far() -> "Cost":
        buffer = TRACER / "per_cpu/cpu0/stats"
        return Cost(figure(buffer, "entries:") + figure(buffer, "overrun:"), figure(Path("/proc/vmstat"), "pgfault"))


class Samples:
    def __init__(self) -> None:
        self.values: defaultdict[str, list[float]] = defaultdict(list)
        self.costs: dict[str, Cost] = {}
        self.counts: dict[str, object] = {}
        self.is_tracing = False

    def rounds(self, count: int = ROUNDS) -> Iterator[None]:
        """In the lab one more follows, which is traced and not timed."""
        for _ in range(count):
            yield
        if TRACER.exists():
            self.set_tracing(True)
            yield
            self.set_tracing(False)

    def set_tracing(self, on: bool) -> None:
        (TRACER / "events/kvm/kvm_exit/enable").write_text(str(int(on)))
        self.is_tracing = on

    def time(self, name: str, action: Callable[[], T], mib: int | None = None) -> T:
        """Records milliseconds, or for a transfer of `mib` its rate."""
        time.sleep(SETTLING_SECONDS)
        if self.is_tracing:
            before = Cost.so_far()
            result = action()
            after = Cost.so_far()
            self.costs[name] = Cost(after.exits - before.exits, after.faults - before.faults)
            return result
        began = time.monotonic()
        result = action()
        seconds = time.monotonic() - began
        self.values[name].append(mib / seconds if mib else seconds * 1e3)
        return result

    def typical(self, name: str, is_rate: bool) -> float:
        """On the counted clock a disturbance can only add time, so there it is the best."""
        values = self.values[name]
        if not COUNTED:
            return statistics.median(values)
        return max(values) if is_rate else min(values)
