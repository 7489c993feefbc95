"""Times pods from their creation to Ready, and weighs them, under berth and runc: scripts/cluster python3 THIS_FILE"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "kubernetes"))
import kube  # type: ignore[import-not-found]  # noqa: E402

PODS = 10
NODE = "node1"
# Each process's share of the memory that it maps, in KiB.
MEMORY = "cat /proc/[0-9]*/smaps_rollup 2>/dev/null | awk '/^Pss:/ { sum += $2 } END { print sum }'"
DAEMONS = "for p in containerd kubelet kube-proxy; do cat /proc/$(cat /run/$p.pid)/smaps_rollup; done"


def pods_memory() -> float:
    daemons = kube.on_node(NODE, DAEMONS + " | awk '/^Pss:/ { sum += $2 } END { print sum }'")
    return (int(kube.on_node(NODE, MEMORY)) - int(daemons)) / 1024


def seconds_to_ready(namespace: kube.Namespace, name: str) -> float:
    began = time.monotonic()
    namespace.pod(name, kube.container(kube.IDLE, resources={"limits": {"memory": "128Mi"}}), nodeName=NODE)
    namespace.ready(name)
    return time.monotonic() - began


def measure(runtime: str) -> tuple[float, float]:
    namespace = kube.Namespace(f"bench-{runtime}", runtime)
    # The first makes the image's disk and the template.
    seconds_to_ready(namespace, "first")
    before = pods_memory()
    seconds = [seconds_to_ready(namespace, f"pod-{number}") for number in range(PODS)]
    mebibytes = (pods_memory() - before) / PODS
    namespace.delete()
    return statistics.median(seconds), mebibytes


def main() -> None:
    kube.install()
    berth, runc = measure("berth"), measure("runc")
    print(f"| On {kube.ENGINE} | berth | runc | Ratio |\n|---|---|---|---|")
    for row, ours, theirs in zip(["Creation to Ready, s", "Memory for each pod, MiB"], berth, runc, strict=True):
        print(f"| {row} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.1f} |")


main()
