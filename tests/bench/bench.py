"""Measures berth beside its peers, turn by turn, and prints a table. `scripts/bench` runs it in a prepared folder."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import table
from density import density
from relays import relays
from samples import Samples
from sdks import peer_sdk, sdk
from starts import forks, peer, shapes, starts
from work import work

PARTS = {part.__name__: part for part in (starts, shapes, forks, relays, work, density, sdk, peer, peer_sdk)}


def main() -> None:
    names = os.environ.get("BENCH_PARTS", "").split() or list(PARTS)
    if unknown := set(names) - set(PARTS):
        sys.exit(f"BENCH_PARTS has {', '.join(unknown)}; choose among {' '.join(PARTS)}")
    samples = Samples()
    try:
        for name in names:
            PARTS[name](samples)
    finally:
        if left := [path.name for path in Path("home/sandboxes").glob("[!.]*")]:
            subprocess.run(["berth", "rm", "-f", *left], stdout=subprocess.DEVNULL, check=False)
        table.show(samples)
        costs = {name: asdict(cost) for name, cost in samples.costs.items()}
        Path(sys.argv[1]).write_text(json.dumps({"samples": samples.values, "counts": samples.counts, "costs": costs}))


main()
