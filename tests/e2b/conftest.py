"""A `berth api --e2b` for the stock SDKs. `tests/e2e/e2b.rs` provides the home, the images and the network."""

import os
import shlex
import subprocess
import time

import pytest

ADDRESS = "127.0.0.1:3000"
URL = f"http://{ADDRESS}"
VARIABLES = 6


class Server:
    def __init__(self):
        self.process = None

    def start(self, *options):
        self.stop()
        command = ["berth", "api", "--listen", ADDRESS, "--e2b", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout.readline() == f"{URL}\n"
        lines = [shlex.split(self.process.stdout.readline()) for _ in range(VARIABLES)]
        self.variables = dict(assignment.split("=", 1) for _, assignment in lines)
        os.environ.update(self.variables)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture(scope="session", autouse=True)
def server():
    server = Server()
    server.start()
    yield server
    server.stop()


def berth(line):
    return subprocess.run(["berth", *shlex.split(line)], check=True, stdout=subprocess.PIPE, text=True).stdout


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="session")
def sandbox(server):
    from e2b import Sandbox

    with Sandbox.create(timeout=3000, envs={"SHARED": "sandbox"}, metadata={"team": "a&b =%25/é"}) as sandbox:
        yield sandbox
