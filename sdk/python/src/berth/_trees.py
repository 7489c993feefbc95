"""Packs and unpacks the tar archives in which whole trees travel."""

from __future__ import annotations

import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from ._errors import BerthError


def pack(folder: Path, into: IO[bytes]) -> None:
    """Archives what is in the folder. Links stay links."""
    with tarfile.open(fileobj=into, mode="w") as archive:
        for child in sorted(folder.iterdir()):
            archive.add(child, child.name, filter=_without_owner)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def unpack(source: IO[bytes], target: Path) -> None:
    """Makes `target` a copy of the archive's top entry. The archive is the guest's, so it may be hostile."""
    try:
        with tarfile.open(fileobj=source, mode="r:", errorlevel=1) as archive:
            members = archive.getmembers()
            if members and members[0].isdir():
                _check_kind(target, "folder")
                _unpack_folder(archive, members, target)
            elif members and members[0].isfile():
                _check_kind(target, "file")
                _unpack_file(archive, members[0], target)
            elif members and members[0].issym():
                _check_kind(target, "link")
                _unpack_link(members[0], target)
            else:
                raise tarfile.TarError("it is no file, folder or link")
    except (tarfile.TarError, KeyError, ValueError) as error:
        raise BerthError(f"the download to {target} is refused: {error}", "copy_failed") from error


def _check_kind(target: Path, kind: str) -> None:
    present = _kind_of(target)
    if present not in (None, kind):
        cause = f"{target} is a {present}, and the guest's path is a {kind}"
        raise BerthError(cause, "wrong_file_type", "download to another path, or remove that one first")


def _kind_of(path: Path) -> str | None:
    if path.is_symlink():
        return "link"
    if path.is_dir():
        return "folder"
    if path.is_file():
        return "file"
    return "special file" if path.exists() else None


def _unpack_link(member: tarfile.TarInfo, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    target.symlink_to(member.linkname)


def _unpack_file(archive: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    content = archive.extractfile(member)
    assert content is not None
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        shutil.copyfileobj(content, file)
    if target.is_file():
        target.chmod(member.mode & 0o755 | 0o600)


def _unpack_folder(archive: tarfile.TarFile, members: list[tarfile.TarInfo], target: Path) -> None:
    """Makes links and follows none. tarfile's own filter for this is missing from Debian 12's Python."""
    top = PurePosixPath(members[0].name)
    target.mkdir(parents=True, exist_ok=True)
    for member in members[1:]:
        path = _place(target, top, member.name)
        if path.is_symlink() or path.is_file():
            path.unlink()
        if member.isdir():
            path.mkdir(exist_ok=True)
        elif member.issym():
            path.symlink_to(member.linkname)
        elif member.islnk():
            os.link(_place(target, top, member.linkname), path, follow_symlinks=False)
        elif member.isfile():
            _unpack_file(archive, member, path)
        else:
            raise tarfile.TarError(f"{member.name!r} is no file, folder or link")


def _place(target: Path, top: PurePosixPath, name: str) -> Path:
    """Where an entry belongs. It is below `target`, and no link leads to it."""
    path = target
    for part in PurePosixPath(name).relative_to(top).parts:
        # On Windows, a name can have a drive or another separator in it.
        if part == ".." or Path(part).name != part or (path != target and path.is_symlink()):
            raise tarfile.TarError(f"{name!r} is not inside the folder")
        path /= part
    if path == target:
        raise tarfile.TarError(f"{name!r} is the folder itself")
    return path
