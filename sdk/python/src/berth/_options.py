"""The options of a sandbox and of a command, and the JSON that they become."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Union

Size = Union[int, str]
"""A number of bytes, or a string such as "512M"."""

Command = Union[str, Sequence[str]]
"""The words of a command, or a string for `/bin/sh -c`."""


class _MountPlace(TypedDict):
    type: Literal["volume", "bind", "tmpfs"]
    target: str


class Mount(_MountPlace, total=False):
    source: str | os.PathLike[str]
    read_only: bool


class _SecretUse(TypedDict):
    name: str
    hosts: Sequence[str]


class Secret(_SecretUse, total=False):
    """Without `value`, it is the server's variable of that name."""

    value: str


class _ChangeableOptions(TypedDict, total=False):
    cpus: float
    memory: Size
    disk: Size
    net: Literal["none", "public"]
    allow: Sequence[str]
    deny: Sequence[str]
    publish: Sequence[str]
    secrets: Sequence[Secret]
    secret_ca: Sequence[str]
    labels: Mapping[str, str]
    ttl: float | None
    idle: float | None
    on_expire: Literal["stop", "suspend", "remove"]


class CreateOptions(_ChangeableOptions, total=False):
    """The keywords of `create`. Times are in seconds, and certificates in PEM."""

    name: str | None
    pull: Literal["missing", "always", "never"]
    command: Command
    workdir: str
    user: str
    hostname: str
    engine: str
    kernel: str | os.PathLike[str]
    proxy: str
    env: Mapping[str, str]
    mounts: Sequence[Mount]
    read_only: bool
    cold: bool
    keep_output: Size
    dns: Sequence[str]
    trust_ca: Sequence[str]


class UpdateOptions(_ChangeableOptions, total=False):
    """The keywords of `update`. `cpus`, `memory` and `disk` apply from the next start."""

    unpublish: Sequence[str]
    remove_labels: Sequence[str]
    remove_secrets: Sequence[str]


def _refuse_unknown(function: str, options: Mapping[str, object], known: Mapping[str, object]) -> None:
    for name in options:
        if name not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def given(**fields: object) -> dict[str, Any]:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def words(command: Command) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


def create_body(image: str, options: CreateOptions) -> dict[str, Any]:
    _refuse_unknown("create", options, CreateOptions.__annotations__)
    body = given(image=image, **options)
    if "command" in body:
        body["command"] = words(body["command"])
    return body


def update_body(options: UpdateOptions) -> dict[str, Any]:
    """None is sent, because it lifts a limit."""
    _refuse_unknown("update", options, UpdateOptions.__annotations__)
    return dict(options)


def command_body(
    command: Command,
    id: str | None,
    env: Mapping[str, str] | None,
    workdir: str | None,
    user: str | None,
    timeout: float | None,
) -> dict[str, Any]:
    """It always has an id, so that asking twice starts one process."""
    body = given(env=env, workdir=workdir, user=user, timeout=timeout)
    body["id"] = os.urandom(12).hex() if id is None else id
    body["command"] = words(command)
    return body


def terminal_size(terminal: object) -> dict[str, int]:
    size = (24, 80) if terminal is True else terminal
    if not isinstance(size, (tuple, list)) or [type(number) for number in size] != [int, int]:
        raise TypeError(f"terminal cannot be {terminal!r}; give (rows, columns), or True for 24 by 80")
    return {"rows": size[0], "columns": size[1]}
