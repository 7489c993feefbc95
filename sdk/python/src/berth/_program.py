"""Finds the `berth` program, and is the console script that runs it."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from ._errors import NoConnectionError

BUNDLED = Path(__file__).parent / "_bundle" / "bin" / "berth"


def find_program() -> str:
    chosen = os.environ.get("BERTH_PROGRAM")
    if chosen:
        return chosen
    if BUNDLED.is_file():
        return str(BUNDLED)
    for folder in os.get_exec_path():
        candidate = Path(folder, "berth")
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK) and not _is_console_script(candidate):
            return str(candidate.absolute())
    raise NoConnectionError(
        "this package has no berth program for this platform, and none is on PATH",
        "missing_program",
        "set BERTH_URL to a `berth api` on a Linux host, or BERTH_PROGRAM to the program",
    )


def _is_console_script(path: Path) -> bool:
    """Whether it only leads back here: as this package's script, or as the shim that pyenv or asdf puts before it."""
    if path.parent.name == "shims":
        return True
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(b"#!") and b"berth._program" in start


def main() -> None:
    try:
        program = find_program()
        if _is_console_script(Path(program)):
            sys.exit(f"berth: {program} is the Python package's launcher; set BERTH_PROGRAM to the program itself")
        # Python ignores these, and the program would inherit that.
        for name in ("SIGPIPE", "SIGXFSZ"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_DFL)
        os.execvp(program, [program, *sys.argv[1:]])
    except NoConnectionError as error:
        sys.exit(f"berth: {error}")
    except OSError as error:
        sys.exit(f"berth: cannot run {program}: {error.strerror}")
