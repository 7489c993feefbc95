"""What a command gives."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

StreamName = Literal["stdout", "stderr"]

_TIMED_OUT = 124
_SIGNALLED = 128


class Chunk(NamedTuple):
    """Some output. `offset` is how many bytes of its stream come before it."""

    stream: StreamName
    offset: int
    data: bytes


@dataclass
class ExitStatus:
    """How a process ended. `exit_code` is as a shell shows it: 128 + `signal`, or 124 after a timeout."""

    exit_code: int
    signal: int | None
    timed_out: bool
    oom_killed: bool


@dataclass
class RunResult(ExitStatus):
    """The status and the output of a command. A stream that went to a callback is empty."""

    stdout_bytes: bytes
    stderr_bytes: bytes

    @cached_property
    def stdout(self) -> str:
        """As UTF-8, with U+FFFD for what is not."""
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        """As UTF-8, with U+FFFD for what is not."""
        return self.stderr_bytes.decode(errors="replace")


def exit_status(fields: dict[str, Any]) -> ExitStatus:
    """The status in an `exited` event, or in a process that has exited."""
    signal = fields.get("signal")
    if fields["timed_out"]:
        exit_code = _TIMED_OUT
    elif signal is not None:
        exit_code = _SIGNALLED + signal
    else:
        exit_code = fields["exit_code"]
    return ExitStatus(exit_code, signal, fields["timed_out"], fields["oom_killed"])
