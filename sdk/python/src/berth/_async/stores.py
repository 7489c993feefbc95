"""What a server keeps beside its sandboxes: images, volumes and snapshots."""

from __future__ import annotations

import builtins
from contextlib import closing
from typing import Callable

from .._errors import BerthError, Cut
from .._options import Size, given
from .._patience import SILENCE
from .._records import ImageInfo, PullProgress, SnapshotInfo, VolumeInfo
from .._seam_async import notify, sleep
from .._wire import JSON_TYPE, Request, escape, query, to_json
from .caller import AsyncCaller
from .lines import AsyncLines


class AsyncImages:
    def __init__(self, caller: AsyncCaller) -> None:
        self._caller = caller

    async def list(self) -> builtins.list[ImageInfo]:
        return [ImageInfo(fields) for fields in await self._caller.get("/images")]

    async def pull(self, image: str, *, on_progress: Callable[[PullProgress], object] | None = None) -> ImageInfo:
        """After a cut it pulls again, so progress can go back."""
        request = Request("POST", "/images/pull", JSON_TYPE, to_json({"image": image}), SILENCE)
        patience = self._caller.patience()
        with closing(AsyncLines(self._caller, request)) as lines:
            while True:
                try:
                    fields = await lines.read()
                    if fields is None:
                        raise Cut("the pull ended without a last event")
                except BerthError as error:
                    await sleep(patience.delay_after(error))
                    continue
                patience.answered()
                if fields["event"] == "pulled":
                    return ImageInfo(fields["image"])
                if fields["event"] == "progress" and on_progress is not None:
                    await notify(on_progress, PullProgress(fields))

    async def remove(self, image: str) -> None:
        await self._caller.change("DELETE", f"/images{query(name=image)}")


class AsyncVolumes:
    def __init__(self, caller: AsyncCaller) -> None:
        self._caller = caller

    async def list(self) -> builtins.list[VolumeInfo]:
        return [VolumeInfo(fields) for fields in await self._caller.get("/volumes")]

    async def get(self, name: str) -> VolumeInfo:
        return VolumeInfo(await self._caller.get(f"/volumes/{escape(name)}"))

    async def create(self, name: str, *, size: Size | None = None) -> VolumeInfo:
        return VolumeInfo(await self._caller.change("PUT", f"/volumes/{escape(name)}", given(size=size)))

    async def remove(self, name: str) -> None:
        await self._caller.change("DELETE", f"/volumes/{escape(name)}")


class AsyncSnapshots:
    def __init__(self, caller: AsyncCaller) -> None:
        self._caller = caller

    async def list(self) -> builtins.list[SnapshotInfo]:
        return [SnapshotInfo(fields) for fields in await self._caller.get("/snapshots")]

    async def remove(self, name: str) -> None:
        await self._caller.change("DELETE", f"/snapshots/{escape(name)}")
