"""Files, watches and signed URLs."""

import asyncio
import io
import random

import httpx
import pytest
from e2b import AsyncSandbox, FileNotFoundException, FileType, InvalidArgumentException


def test_files_are_written_with_roots_rights_and_belong_to_the_user(sandbox):
    written = sandbox.files.write("/srv/new/a é.txt", "text", metadata={"by": "test"})
    assert (written.name, written.metadata) == ("a é.txt", {"by": "test"})
    moved = sandbox.files.rename(written.path, "~/moved/b.txt")
    assert (moved.path, moved.size, moved.permissions) == ("/home/user/moved/b.txt", 4, "-rw-r--r--")
    owners = sandbox.commands.run("stat -c %U /srv /srv/new moved moved/b.txt; ln -s moved link").stdout
    assert owners.split() == ["root", "user", "user", "user"]
    link = sandbox.files.get_info("link")
    assert (link.type, link.symlink_target) == (FileType.DIR, "/home/user/moved")
    assert [(entry.name, entry.metadata) for entry in sandbox.files.list("link")] == [("b.txt", {"by": "test"})]
    assert [sandbox.files.make_dir("moved/c"), sandbox.files.make_dir("moved/c")] == [True, False]
    with pytest.raises(InvalidArgumentException):
        sandbox.files.read("moved")
    sandbox.files.remove("moved")
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("moved/b.txt")


def test_each_form_of_upload_arrives_exact(sandbox):
    data = random.Random(1).randbytes(1 << 20)
    sandbox.files.write_files([{"path": "forms/1", "data": data}, {"path": "forms/2", "data": b""}])
    sandbox.files.write("forms/3", io.BytesIO(data))
    sandbox.files.write("forms/4", data, gzip=True)
    assert [sandbox.files.read(f"forms/{number}", format="bytes") for number in range(1, 5)] == [data, b"", data, data]
    with pytest.raises(InvalidArgumentException, match="3 KiB"):
        sandbox.files.write("forms/5", "", metadata={"large": "x" * 4000})


def test_a_form_with_no_boundary_in_it_is_refused_at_a_limit(sandbox):
    headers = {"Content-Type": "multipart/form-data; boundary=never"}
    answer = httpx.post(sandbox.upload_url("a"), content=b"x" * ((4 << 20) + 1), headers=headers, timeout=60)
    assert "4 MiB" in answer.json()["message"]


def test_a_poll_has_every_change_from_before_it(sandbox):
    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir("watched", include_entry=True)
    assert watch.get_new_events() == []
    sandbox.files.write("watched/a", "text")
    assert [(event.type.name, event.entry.size) for event in watch.get_new_events()] == [
        ("CREATE", 4),
        ("WRITE", 4),
        ("CHMOD", 4),
    ]
    sandbox.files.remove("watched")
    assert [(event.type.name, event.name) for event in watch.get_new_events()] == [("REMOVE", "a")]
    watch.stop()


def test_a_watch_streams(sandbox):
    async def first_change():
        same = await AsyncSandbox.connect(sandbox.sandbox_id)
        await same.files.make_dir("streamed/deep")
        changes = asyncio.Queue()
        watch = await same.files.watch_dir("streamed", changes.put_nowait, recursive=True)
        await same.files.write("streamed/deep/a", "")
        change = await changes.get()
        await watch.stop()
        return change.type.name, change.name

    assert asyncio.run(first_change()) == ("CREATE", "deep/a")


def test_a_signed_url_opens_one_path_for_one_operation_and_for_its_time(sandbox):
    upload, download = sandbox.upload_url("signed"), sandbox.download_url("signed", use_signature_expiration=600)
    assert httpx.post(upload, files={"file": ("/etc/passwd", b"data")}, timeout=60).json()[0]["name"] == "signed"
    assert httpx.get(download, timeout=60).content == b"data"
    for url in upload, download.replace("path=signed", "path=other"), download.split("&signature")[0]:
        assert httpx.get(url, timeout=60).status_code == 401
    late = httpx.get(sandbox.download_url("signed", use_signature_expiration=-10), timeout=60)
    assert late.json() == {"code": 401, "message": "signature is already expired"}
