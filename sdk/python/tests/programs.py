"""The real program, as a server and as a command line, and scripts that use the SDK."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import berth

KEY = "a-key-for-the-tests-only"
PATIENCE = 300


def cli(*arguments):
    return subprocess.run([os.environ["BERTH_PROGRAM"], *arguments], check=True, stdout=subprocess.PIPE).stdout


def inspect(name):
    return json.loads(cli("inspect", "--json", name))


def sandbox_names():
    return [sandbox["name"] for sandbox in json.loads(cli("ps", "-a", "--json"))]


def wait_until(condition):
    """Polls for something that happens by itself, and gives the seconds that it took."""
    start = time.monotonic()
    while not condition():
        assert time.monotonic() - start < PATIENCE, "it never happened"
        time.sleep(0.2)
    return time.monotonic() - start


class Server:
    """A `berth api`, by default on a free port of loopback."""

    def __init__(self, *options):
        self._options = options if "--socket" in options else ("--listen", "127.0.0.1:0", *options)
        self.start()

    def start(self):
        command = [os.environ["BERTH_PROGRAM"], "api", *map(str, self._options)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "BERTH_API_KEY": KEY})
        self.url = self._process.stdout.readline().decode().strip()
        assert self.url, "the server did not start"

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


@contextmanager
def script(source, *arguments, **variables):
    """Runs Python with pipes for text, and kills it at the end. A variable of None is unset."""
    environment = {**os.environ, "PYTHONPATH": str(Path(berth.__file__).parent.parent), **variables}
    with subprocess.Popen(
        [sys.executable, "-u", "-c", textwrap.dedent(source), *arguments],
        env={name: value for name, value in environment.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(source, *arguments, **variables):
    with script(source, *arguments, **variables) as process:
        stdout, stderr = process.communicate(timeout=PATIENCE)
    assert (process.returncode, stderr) == (0, "")
    return stdout
