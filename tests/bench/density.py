"""What many idle sandboxes cost."""

import json
import os
import time
from functools import partial
from pathlib import Path

from samples import SHAPE, Samples, run

SANDBOXES = int(os.environ.get("BENCH_SANDBOXES", "100"))
IDLE_SECONDS = 60


def pss_without_guest_ram(pid: int) -> int:
    total, pss, counted = 0, 0, True
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        if "-" in line.split()[0]:
            counted = not line.endswith("/memory")
        elif line.startswith("Pss:"):
            pss = int(line.split()[1])
        # Guest RAM is the snapshot's mapping, and the one that asks for huge pages.
        elif line.startswith("VmFlags:") and counted and " hg" not in line:
            total += pss
    return total


def pss(pid: int) -> int:
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])


def cpu_seconds(pid: int) -> float:
    # The C library's clock_getcpuclockid, which Python lacks.
    return time.clock_gettime(~pid << 3 | 2)


def measure_idle(samples: Samples) -> None:
    states = [json.loads(path.read_text()) for path in Path("home/sandboxes").glob("*/state.json")]
    pids = [state[key] for state in states for key in ("keeper_pid", "vmm_pid")]
    before = sum(map(cpu_seconds, pids))
    time.sleep(IDLE_SECONDS)
    used = sum(map(cpu_seconds, pids)) - before
    samples.counts["microseconds of CPU a second per idle sandbox"] = round(used * 1e6 / IDLE_SECONDS / len(states))
    for name, kib in (("MiB per idle sandbox", pss), ("MiB per idle sandbox, guest RAM apart", pss_without_guest_ram)):
        samples.counts[name] = round(sum(map(kib, pids)) / 1024 / len(states), 2)


def density(samples: Samples) -> None:
    for number in range(1, SANDBOXES + 1):
        name = "first starts" if number <= 5 else "last starts" if number > SANDBOXES - 5 else "other starts"
        samples.time(name, partial(run, f"berth create --name d{number} {SHAPE} builtin"))
        if number == min(10, SANDBOXES):
            measure_idle(samples)
