"""The measures with their targets, as a table and a chart."""

from dataclasses import dataclass

from density import SANDBOXES
from samples import Samples

BAR_OF_PEER = 12
LONGEST_BAR = 72


@dataclass(frozen=True)
class Row:
    title: str
    ours: str
    theirs: str
    # The most that the ratio may be, or for a rate the least.
    target: float | None = None
    is_rate: bool = False


ROWS = [
    Row("`run --cold` to first byte", "cold", "floor boot", 1.1),
    Row("`run` from a template to first byte", "template", "floor restore", 1.4),
    Row("The whole of that `run`", "cli run", "floor restore", 1.6),
    Row("The same, beside microsandbox", "cli run", "msb run", 0.033),
    Row("20 of them back to back", "20 runs", "floor 20 runs", 0.7),
    Row("`run` with a share", "run with a share", "cli run", 1.5),
    Row("`run` with a volume", "run with a volume", "cli run", 1.5),
    Row("`run` with a secret", "run with a secret", "cli run", 1.5),
    Row("2 vCPUs and 4 GiB, from a template", "large template", "template", 1.25),
    Row("2 vCPUs and 4 GiB, cold", "large cold", "cold", 1.25),
    Row("`fork`, and an exec in the copy", "fork", "floor fork", 0.5),
    Row("The whole of `berth exec s true`", "cli exec", "floor command", 1.7),
    Row("The same, beside microsandbox", "cli exec", "msb exec"),
    Row("An exec through the library", "exec", "floor exec"),
    Row("An exec through the Python SDK", "sdk exec", "library exec", 1.5),
    Row("The same, beside microsandbox's", "sdk exec", "msb sdk exec"),
    Row("A stream through the Python SDK", "sdk stream", "library stream", 0.7, is_rate=True),
    Row("The same, beside microsandbox's", "sdk stream", "msb sdk stream", is_rate=True),
    Row("p99 of the library's exec beside a bulk stream", "busy p99", "idle p99", 2),
    Row("p99 of that beside `fsync`s", "fsync p99", "quiet disk p99", 2),
    Row("Forwarded TCP in", "forward r", "floor r", 0.9, is_rate=True),
    Row("Forwarded TCP out", "forward w", "floor w", 0.9, is_rate=True),
    Row("Exec stream in", "stream r", "floor r", 0.8, is_rate=True),
    Row("Exec stream out", "stream w", "floor w", 0.8, is_rate=True),
    Row("SSH out", "ssh", "floor w", 0.4, is_rate=True),
    Row("Egress in", "egress", "floor r", is_rate=True),
    Row("Touching 256 MiB of fresh memory", "touch", "floor touch", 1),
    Row("Writing 64 MiB", "write", "floor write", 1),
    Row("Reading 64 MiB", "read", "floor read", 1),
    Row("50 `fsync`s", "fsync", "floor fsync", 1),
    Row("A C compile", "compile", "floor compile", 1),
    Row(f"Start of idle sandbox {SANDBOXES}", "last starts", "first starts", 1.2),
]


def ratio(samples: Samples, row: Row) -> float:
    return round(samples.typical(row.ours, row.is_rate) / samples.typical(row.theirs, row.is_rate), 2)


def verdict(row: Row, measured: float) -> str:
    if row.target is None:
        return ""
    if row.is_rate:
        return f"≥ {row.target}, {'met' if measured >= row.target else 'missed'}"
    return f"≤ {row.target}, {'met' if measured <= row.target else 'missed'}"


def cells(samples: Samples, row: Row) -> list[str]:
    unit = "MiB/s" if row.is_rate else "ms"
    ours, theirs = (f"{samples.typical(name, row.is_rate):.1f} {unit}" for name in (row.ours, row.theirs))
    costs = [samples.costs[name] for name in (row.ours, row.theirs) if name in samples.costs]
    if row.ours not in samples.costs:
        costs = []
    exits = " / ".join(str(cost.exits) for cost in costs)
    faults = " / ".join(str(cost.faults) for cost in costs)
    measured = ratio(samples, row)
    return [row.title, ours, f"{row.theirs}: {theirs}", f"{measured:.2f}", verdict(row, measured), exits, faults]


def show(samples: Samples) -> None:
    rows = [row for row in ROWS if samples.values.get(row.ours) and samples.values.get(row.theirs)]
    print("| Measure | berth | Compared with | Ratio | Target | Exits | Page faults |\n|---|---|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(cells(samples, row))} |")
    print(f"\nTime taken, as a multiple of the floor's:\n\n{'The floor':36} {'█' * BAR_OF_PEER} 1.0")
    for row in rows:
        if row.theirs.startswith("floor"):
            times = 1 / ratio(samples, row) if row.is_rate else ratio(samples, row)
            bar = "█" * min(round(times * BAR_OF_PEER), LONGEST_BAR)
            print(f"{row.title.replace('`', ''):36} {bar} {times:.1f}")
    print()
    for name, value in samples.counts.items():
        print(f"{name}: {value}")
