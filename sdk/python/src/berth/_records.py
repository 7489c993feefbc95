"""The objects that the server describes. `berth api --openapi` explains every field."""

from __future__ import annotations

from typing import Any, Literal


class Record:
    """A JSON object with its fields as attributes, also those that a newer server adds. `vars()` gives a dict."""

    def __init__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class ServerInfo(Record):
    version: str
    engine: str


class SandboxInfo(Record):
    id: str
    name: str
    state: str
    reason: str | None = None
    suspended: bool
    generation: int
    engine: str | None = None
    image: str
    created_at: str
    command: list[str] | None = None
    cpus: float
    memory_bytes: int
    disk_bytes: int
    labels: dict[str, str]
    ports: list[dict[str, Any]]
    mounts: list[dict[str, Any]]
    network: dict[str, Any]
    secrets: list[dict[str, Any]]
    ttl_seconds: float | None = None
    idle_seconds: float | None = None
    on_expire: str
    expires_at: str | None = None


class ProcessInfo(Record):
    """`exit_code` is the process's own here, so None after a signal. `stdout_bytes` and `stderr_bytes` are counts."""

    id: str
    pid: int | None = None
    command: list[str]
    generation: int
    state: Literal["running", "exited", "lost"]
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool
    oom_killed: bool
    stdout_bytes: int
    stderr_bytes: int


class Stats(Record):
    guest: dict[str, Any] | None = None
    open_channels: int
    running_processes: int
    host_disk_bytes: int
    boot_millis: int
    from_template: bool


class ChannelInfo(Record):
    id: str
    kind: str
    process: str | None = None
    target: str | None = None
    parent: str | None = None
    name: str | None = None
    rule: str | None = None
    generation: int
    state: str
    reason: str | None = None
    detail: str | None = None
    closed_by: str | None = None
    bytes_in: int
    bytes_out: int
    opened_at: str
    closed_at: str | None = None


class Event(Record):
    """Something that happened to a sandbox. Its other fields depend on `event`."""

    time: str
    event: str


class FileEntry(Record):
    name: str
    path: str
    type: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    owner: str
    group: str
    modified_at: str
    link_target: str | None = None


class FileChange(Record):
    """`path` is relative to what is watched. `overflow` has none, and means that changes were missed."""

    event: Literal["created", "written", "removed", "renamed", "attributes", "overflow"]
    path: str | None = None


class SnapshotInfo(Record):
    name: str
    sandbox: str
    image: str
    created_at: str
    size_bytes: int
    disk_only: bool


class ImageInfo(Record):
    name: str
    id: str
    size_bytes: int
    stored_at: str


class PullProgress(Record):
    stage: str
    layer: str
    done: int
    total: int


class VolumeInfo(Record):
    name: str
    created_at: str | None = None
    size_bytes: int
    host_bytes: int
    used_by: list[str]
    held_by: list[str]
