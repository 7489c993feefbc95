"""Packs and unpacks the tar archives in which whole trees travel."""

from __future__ import annotations

import copy
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from ._errors import BerthError, UnsupportedError


def pack(folder: Path, into: IO[bytes]) -> None:
    """Archives what is in the folder. Links stay links."""
    with tarfile.open(fileobj=into, mode="w") as archive:
        for child in sorted(folder.iterdir()):
            archive.add(child, child.name, filter=_without_owner)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def require_safe_unpacking() -> None:
    if not hasattr(tarfile, "data_filter"):
        remedy = "use Python 3.9.17, 3.10.12, 3.11.4 or later"
        raise UnsupportedError("this Python's tarfile cannot unpack a guest's archive safely", "unsupported", remedy)


def unpack(source: IO[bytes], target: Path) -> None:
    """Makes `target` a copy of the archive's top entry. The archive is the guest's, so it may be hostile."""
    try:
        with tarfile.open(fileobj=source, mode="r:", errorlevel=1) as archive:
            members = archive.getmembers()
            if members and members[0].isdir():
                _unpack_folder(archive, members, target)
            elif members and members[0].isfile():
                _unpack_file(archive, members[0], target)
            else:
                raise tarfile.TarError("it is neither a file nor a folder")
    except (tarfile.TarError, KeyError, ValueError) as error:
        raise BerthError(f"the download to {target} is refused: {error}", "copy_failed") from error


def _unpack_file(archive: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    content = archive.extractfile(member)
    assert content is not None
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        shutil.copyfileobj(content, file)
    if target.is_file():
        target.chmod(member.mode & 0o755 | 0o600)


def _unpack_folder(archive: tarfile.TarFile, members: list[tarfile.TarInfo], target: Path) -> None:
    # The filter confines the archive to the folder that it is unpacked in, so that must be `target`, not its parent.
    top = PurePosixPath(members[0].name)
    inner = [_moved_out_of(top, member) for member in members[1:]]
    _refuse_paths_through_links(inner)
    target.mkdir(parents=True, exist_ok=True)
    archive.extractall(target, inner, filter="data")


def _moved_out_of(top: PurePosixPath, member: tarfile.TarInfo) -> tarfile.TarInfo:
    moved = copy.copy(member)
    moved.name = _relative(top, member.name)
    if member.islnk():
        moved.linkname = _relative(top, member.linkname)
    return moved


def _relative(top: PurePosixPath, name: str) -> str:
    path = PurePosixPath(name).relative_to(top)
    if not path.parts or ".." in path.parts:
        raise tarfile.TarError(f"{name!r} is not inside the folder")
    return str(path)


def _refuse_paths_through_links(members: list[tarfile.TarInfo]) -> None:
    """No honest archive has these, and long chains of links get past the filter of older Pythons."""
    links = {PurePosixPath(member.name) for member in members if member.issym()}
    for member in members:
        path = PurePosixPath(member.name)
        passed = list(path.parents) if member.issym() else [path, *path.parents]
        if member.islnk():
            passed += PurePosixPath(member.linkname).parents
        if not links.isdisjoint(passed):
            raise tarfile.TarError(f"{member.name!r} leads through a link")
