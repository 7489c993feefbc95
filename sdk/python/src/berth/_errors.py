"""The exceptions, and which of the server's codes raises which."""

from __future__ import annotations

import errno
from typing import Any


class BerthError(Exception):
    """Any failure of berth. `code` is stable, and `status` is the HTTP status, if one came with it."""

    def __init__(self, cause: str, code: str = "unknown", remedy: str | None = None, status: int | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.code = code
        self.remedy = remedy
        self.status = status

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause


class NoConnectionError(BerthError, ConnectionError):
    """The server cannot be started or reached, or has been out of reach for too long."""


class AuthenticationError(BerthError):
    """The API key is missing or wrong."""


class NotAllowedError(BerthError):
    """The server does not let this caller do that."""


class LimitError(BerthError):
    """A cap of the server or a limit of the sandbox is reached."""


class UnsupportedError(BerthError):
    """This engine, sandbox or Python cannot do it."""


class SandboxNotFoundError(BerthError):
    """No sandbox has that name."""


class SandboxLostError(BerthError):
    """The sandbox has stopped, crashed or vanished under a command or a handle."""


class SandboxRemovedError(SandboxLostError, SandboxNotFoundError):
    """The sandbox of a handle exists no more."""


class CommandNotFoundError(BerthError):
    """The command is not in the guest."""


class ProcessNotFoundError(BerthError):
    """No process has that id."""


class InputClosedError(BerthError):
    """The process takes no more input."""


class OutputGoneError(BerthError):
    """The output at that offset is no longer kept."""


class WaitTimeoutError(BerthError, TimeoutError):
    """The time of a `wait` has passed. The process runs on."""


class MissingFileError(BerthError, FileNotFoundError):
    """The guest has no such file."""

    errno = errno.ENOENT


class Cut(BerthError):
    """One connection has failed. The SDK tries again, so no caller sees this."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "cut")


_BY_CODE: dict[str, type[BerthError]] = {
    "command_not_found": CommandNotFoundError,
    "input_closed": InputClosedError,
    "limit_reached": LimitError,
    "machine_failed": SandboxLostError,
    "no_such_file": MissingFileError,
    "no_such_process": ProcessNotFoundError,
    "no_such_sandbox": SandboxNotFoundError,
    "not_allowed": NotAllowedError,
    "not_running": SandboxLostError,
    "output_gone": OutputGoneError,
    "process_lost": SandboxLostError,
    "stale": SandboxLostError,
    "stopping": SandboxLostError,
    "unsupported": UnsupportedError,
}


def server_error(fields: dict[str, Any], status: int | None, *, on_handle: bool) -> BerthError:
    """The exception for an error answer or an `error` event. `on_handle` says that the sandbox once existed."""
    code = fields["code"]
    kind = _BY_CODE.get(code, BerthError)
    if status == 401:
        kind = AuthenticationError
    if on_handle and kind is SandboxNotFoundError:
        kind = SandboxRemovedError
    return kind(fields.get("cause") or fields.get("message") or code, code, fields.get("remedy"), status)


def protocol_error(cause: str, status: int | None = None) -> BerthError:
    return BerthError(cause, "protocol_error", "check that the URL is that of a `berth api`", status)
