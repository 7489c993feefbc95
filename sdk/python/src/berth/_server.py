"""The private `berth api` of a script that has no BERTH_URL."""

from __future__ import annotations

import os
import subprocess
import tempfile
import threading

from ._errors import NoConnectionError
from ._forks import watch_forks
from ._log import log
from ._program import find_program

_SCHEME = b"unix://"


class PrivateServer:
    """Starts on first use, and again after its death, always with the variables that it was made with."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket_path = ""
        watch_forks(self)

    def socket_path(self) -> str:
        with self._lock:
            if self._process is not None and self._process.poll() is not None:
                log.info("berth api ended with status %d, and starts again", self._process.returncode)
                self._process = None
            if self._process is None:
                self._process, self._socket_path = self._start()
            return self._socket_path

    def after_fork(self) -> None:
        """The parent's server ends with the parent, so the child starts its own."""
        self._lock = threading.Lock()
        if self._process is not None:
            self._process.poll()  # Tells Popen that this is no child of ours.
            self._process = None

    def _start(self) -> tuple[subprocess.Popen[bytes], str]:
        program = find_program()
        # Its stderr is a file: nobody has to drain that, and it keeps no pipe of the script open.
        with tempfile.TemporaryFile() as stderr:
            try:
                process = subprocess.Popen(
                    [program, "api", "--end-with", str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    env=self._environment,
                    start_new_session=True,
                )
            except OSError as error:
                raise _start_failure(program, str(error)) from error
            assert process.stdout is not None
            with process.stdout:
                line = process.stdout.readline()
            if line.startswith(_SCHEME):
                return process, os.fsdecode(line[len(_SCHEME) :].rstrip(b"\n"))
            process.kill()
            status = process.wait()
            stderr.seek(0)
            said = (line + stderr.read()).decode(errors="replace").strip()
            raise _start_failure(program, said or f"it ended with status {status}")


def _start_failure(program: str, why: str) -> NoConnectionError:
    remedy = "mend that, or set BERTH_URL to a running server"
    return NoConnectionError(f"`{program} api` did not start: {why}", "no_connection", remedy)


_servers: dict[str | None, PrivateServer] = {}


def private_server() -> PrivateServer:
    """The one that all clients of the present BERTH_HOME share."""
    return _servers.setdefault(os.environ.get("BERTH_HOME"), PrivateServer())
