"""Linux microVM sandboxes.

from berth import Sandbox

with Sandbox.create("python:3.12") as sandbox:
    print(sandbox.run(["python", "-c", "print(6 * 7)"]).stdout)
"""

from ._async.client import AsyncClient
from ._async.files import AsyncFiles
from ._async.process import AsyncProcess
from ._async.sandbox import AsyncSandbox
from ._async.watch import AsyncWatch
from ._errors import (
    AuthenticationError,
    BerthError,
    CommandNotFoundError,
    InputClosedError,
    LimitError,
    MissingFileError,
    NoConnectionError,
    NotAllowedError,
    OutputGoneError,
    ProcessNotFoundError,
    SandboxLostError,
    SandboxNotFoundError,
    SandboxRemovedError,
    UnsupportedError,
    WaitTimeoutError,
)
from ._options import CreateOptions, Mount, Secret, UpdateOptions
from ._records import (
    ChannelInfo,
    Event,
    FileChange,
    FileEntry,
    ImageInfo,
    ProcessInfo,
    PullProgress,
    SandboxInfo,
    ServerInfo,
    SnapshotInfo,
    Stats,
    VolumeInfo,
)
from ._results import Chunk, ExitStatus, RunResult
from ._sync.client import Client
from ._sync.files import Files
from ._sync.process import Process
from ._sync.sandbox import Sandbox
from ._sync.watch import Watch

__all__ = [
    "AsyncClient",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncWatch",
    "AuthenticationError",
    "BerthError",
    "ChannelInfo",
    "Chunk",
    "Client",
    "CommandNotFoundError",
    "CreateOptions",
    "Event",
    "ExitStatus",
    "FileChange",
    "FileEntry",
    "Files",
    "ImageInfo",
    "InputClosedError",
    "LimitError",
    "MissingFileError",
    "Mount",
    "NoConnectionError",
    "NotAllowedError",
    "OutputGoneError",
    "Process",
    "ProcessInfo",
    "ProcessNotFoundError",
    "PullProgress",
    "RunResult",
    "Sandbox",
    "SandboxInfo",
    "SandboxLostError",
    "SandboxNotFoundError",
    "SandboxRemovedError",
    "Secret",
    "ServerInfo",
    "SnapshotInfo",
    "Stats",
    "UnsupportedError",
    "UpdateOptions",
    "VolumeInfo",
    "WaitTimeoutError",
    "Watch",
]
