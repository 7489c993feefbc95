"""An exec and a stream through the Python SDK, beside the Rust library and microsandbox's SDK."""

import asyncio
import importlib
import time
from pathlib import Path

import berth
from relays import MIB, PRODUCE, execs
from samples import SETTLING_SECONDS, SHAPE, Samples, run

EXECS = 50


def check_length(output: bytes) -> None:
    if len(output) != MIB << 20:
        raise RuntimeError(f"a stream gave {len(output)} bytes")


def sdk(samples: Samples) -> None:
    run(f"berth create --name s {SHAPE} builtin")
    sandbox = berth.Sandbox.connect("s")
    for _ in range(3):
        time.sleep(SETTLING_SECONDS)
        samples.values["library exec"].extend(execs(EXECS))
        for _ in range(EXECS):
            began = time.monotonic()
            status = sandbox.run(["/bin/true"]).exit_code
            samples.values["sdk exec"].append((time.monotonic() - began) * 1e3)
            if status != 0:
                raise RuntimeError(f"true ended with {status}")
        samples.values["library stream"].append(MIB / float(run(f"time-execs s 1 {PRODUCE}")))
        check_length(samples.time("sdk stream", lambda: sandbox.run(PRODUCE.split()).stdout_bytes, MIB))
    run("berth rm -f s")


async def time_peer(samples: Samples) -> None:
    peer = importlib.import_module("microsandbox")
    network = peer.Network.none()
    sandbox = await peer.Sandbox.create("sdk", image="./rootfs", cpus=1, memory=256, network=network)
    for _ in range(EXECS):
        began = time.monotonic()
        await sandbox.exec("/bin/true")
        samples.values["msb sdk exec"].append((time.monotonic() - began) * 1e3)
    program, *arguments = PRODUCE.split()
    began = time.monotonic()
    check_length((await sandbox.exec(f"/bin/{program}", arguments)).stdout_bytes)
    samples.values["msb sdk stream"].append(MIB / (time.monotonic() - began))
    await sandbox.stop()


def peer_sdk(samples: Samples) -> None:
    if Path("microsandbox").exists():
        asyncio.run(time_peer(samples))
