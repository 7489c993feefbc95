# Generated from _async/stores.py by generate_sync.py. Do not edit.
"""What a server keeps beside its sandboxes: images, volumes and snapshots."""

from __future__ import annotations

import builtins
from contextlib import closing
from typing import Callable

from .._errors import BerthError, Cut
from .._options import Size, given
from .._patience import SILENCE
from .._records import ImageInfo, PullProgress, SnapshotInfo, VolumeInfo
from .._seam_sync import notify, sleep
from .._wire import JSON_TYPE, Request, escape, query, to_json
from .caller import Caller
from .lines import Lines


class Images:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def list(self) -> builtins.list[ImageInfo]:
        return [ImageInfo(fields) for fields in self._caller.get("/images")]

    def pull(self, image: str, *, on_progress: Callable[[PullProgress], object] | None = None) -> ImageInfo:
        """After a cut it pulls again, so progress can go back."""
        request = Request("POST", "/images/pull", JSON_TYPE, to_json({"image": image}), SILENCE)
        patience = self._caller.patience()
        with closing(Lines(self._caller, request)) as lines:
            while True:
                try:
                    fields = lines.read()
                    if fields is None:
                        raise Cut("the pull ended without a last event")
                except BerthError as error:
                    sleep(patience.delay_after(error))
                    continue
                patience.answered()
                if fields["event"] == "pulled":
                    return ImageInfo(fields["image"])
                if fields["event"] == "progress" and on_progress is not None:
                    notify(on_progress, PullProgress(fields))

    def remove(self, image: str) -> None:
        self._caller.change("DELETE", f"/images{query(name=image)}")


class Volumes:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def list(self) -> builtins.list[VolumeInfo]:
        return [VolumeInfo(fields) for fields in self._caller.get("/volumes")]

    def get(self, name: str) -> VolumeInfo:
        return VolumeInfo(self._caller.get(f"/volumes/{escape(name)}"))

    def create(self, name: str, *, size: Size | None = None) -> VolumeInfo:
        return VolumeInfo(self._caller.change("PUT", f"/volumes/{escape(name)}", given(size=size)))

    def remove(self, name: str) -> None:
        self._caller.change("DELETE", f"/volumes/{escape(name)}")


class Snapshots:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def list(self) -> builtins.list[SnapshotInfo]:
        return [SnapshotInfo(fields) for fields in self._caller.get("/snapshots")]

    def remove(self, name: str) -> None:
        self._caller.change("DELETE", f"/snapshots/{escape(name)}")
