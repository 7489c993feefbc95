# Generated from _async/run.py by generate_sync.py. Do not edit.
"""Runs one command to its end, feeding its input while its output is read."""

from __future__ import annotations

from io import BytesIO
from typing import Any, Callable

from .._errors import BerthError, NoConnectionError, ProcessNotFoundError, SandboxLostError
from .._log import log
from .._results import RunResult
from .._seam_sync import Background, Source, notify
from .._wire import escape
from .caller import Caller
from .input import ENDED_CODES, InputWriter, blocks, check_source
from .output import OutputReader

OutputCallback = Callable[[bytes], object]

_KILL_SILENCE = 5.0


def run_command(
    caller: Caller,
    command: dict[str, Any],
    stdin: Source | None,
    callbacks: dict[str, OutputCallback | None],
    *,
    kill_if_abandoned: bool,
) -> RunResult:
    path = f"/processes/{escape(command['id'])}"
    reader = OutputReader(caller, path, 0, 0, True)
    feeder = None
    if stdin is not None:
        check_source("stdin", stdin)
        command["stdin"] = True
        feeder = Feeder(caller, path, stdin)
        reader.on_event = feeder.attend
    reader.start_with(command)
    try:
        return _collect(reader, callbacks)
    except BaseException as error:
        if kill_if_abandoned and not isinstance(error, BerthError):
            _kill(caller, path)
        raise
    finally:
        if feeder is not None:
            feeder.stop()


def _collect(reader: OutputReader, callbacks: dict[str, OutputCallback | None]) -> RunResult:
    kept = {"stdout": BytesIO(), "stderr": BytesIO()}
    for stream, _, data in reader.pieces():
        callback = callbacks[stream]
        if callback is None:
            kept[stream].write(data)
        else:
            notify(callback, data.tobytes())
    status = reader.status
    assert status is not None
    stdout, stderr = kept["stdout"].getvalue(), kept["stderr"].getvalue()
    return RunResult(status.exit_code, status.signal, status.timed_out, status.oom_killed, stdout, stderr)


def _kill(caller: Caller, path: str) -> None:
    """Another exception is on its way to the caller, so a failure here is only logged."""
    try:
        caller.impatient().change("POST", f"{path}/signal", {"signal": "KILL", "tree": True}, _KILL_SILENCE)
    except BerthError as error:
        is_over = error.code == "process_ended" or isinstance(error, (ProcessNotFoundError, SandboxLostError))
        report = log.debug if is_over else log.warning
        report("cannot kill an abandoned command: %s", error)


class Feeder:
    """Sends a command's whole input in the background."""

    def __init__(self, caller: Caller, path: str, source: Source) -> None:
        self._caller = caller
        self._path = path
        self._source = source
        self._background: Background | None = None
        self._failure: Exception | None = None
        self._is_stopped = False

    def attend(self) -> None:
        """For each event of the process: the first shows that it exists, and a later one brings a failure to light."""
        if self._background is None:
            self._background = Background(self._feed)
        elif self._failure is not None:
            raise self._failure

    def stop(self) -> None:
        self._is_stopped = True
        if self._background is not None:
            self._background.cancel()

    def _feed(self) -> None:
        try:
            self._send_all()
        except Exception as error:
            if self._is_stopped or (isinstance(error, BerthError) and error.code in ENDED_CODES):
                log.debug("a command did not take all of its input: %s", error)
                return
            self._failure = error
            # Ending its input instead would pass a part off as the whole.
            if not isinstance(error, NoConnectionError):
                _kill(self._caller, self._path)

    def _send_all(self) -> None:
        writer = InputWriter(self._caller, self._path)
        for block in blocks(self._source):
            if self._is_stopped:
                return
            writer.write(block)
        writer.end()
