"""Writes `src/berth/_sync` from `src/berth/_async`, or with --check fails if it is out of date."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import unasync

ROOT = Path(__file__).resolve().parent
SOURCE = ROOT / "src/berth/_async"
TARGET = ROOT / "src/berth/_sync"
HEADER = "# Generated from _async/{name} by generate_sync.py. Do not edit.\n"


def replacements(sources: list[Path]) -> dict[str, str]:
    """`AsyncThing` becomes `Thing`, and the seam becomes its blocking twin."""
    names = {name for source in sources for name in re.findall(r"\bAsync[A-Z]\w*", source.read_text())}
    return {"_seam_async": "_seam_sync", **{name: name.removeprefix("Async") for name in names}}


def ruff(*arguments: str) -> None:
    options = ["--quiet", "--no-cache", "--config", str(ROOT / "pyproject.toml")]
    subprocess.run([sys.executable, "-m", "ruff", *arguments, *options], check=True)


def read_modules(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text() for path in folder.glob("*.py")}


def generate() -> dict[str, str]:
    sources = sorted(SOURCE.glob("*.py"))
    with tempfile.TemporaryDirectory() as folder:
        rule = unasync.Rule(str(SOURCE), folder, replacements(sources))
        unasync.unasync_files([str(source) for source in sources], [rule])
        ruff("check", "--select", "I", "--fix", folder)
        ruff("format", folder)
        return {name: HEADER.format(name=name) + text for name, text in read_modules(Path(folder)).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    only_check = parser.parse_args().check

    wanted, present = generate(), read_modules(TARGET)
    stale = sorted(name for name in {*wanted, *present} if wanted.get(name) != present.get(name))
    if only_check and stale:
        sys.exit(f"out of date in _sync: {', '.join(stale)}; run generate_sync.py")
    for name in stale:
        TARGET.mkdir(exist_ok=True)
        if name in wanted:
            (TARGET / name).write_text(wanted[name])
        else:
            (TARGET / name).unlink()


if __name__ == "__main__":
    main()
