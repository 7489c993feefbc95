import io
import random
import tarfile

import pytest

import berth
from berth import _trees


def test_a_file_is_written_and_read_whole_or_in_part(sandbox, unique):
    path = f"/tmp/{unique}/a b&é?.txt"
    entry = sandbox.files.write(path, "héllo", mode=0o640)
    assert (entry.name, entry.type, entry.size, entry.mode) == ("a b&é?.txt", "file", 6, 0o640)
    assert sandbox.files.stat(path) == entry
    assert sandbox.files.read_text(path) == "héllo"
    assert sandbox.files.read(path, offset=3, length=2) == b"ll"
    assert sandbox.files.read(path, length=0) == b""


def test_a_large_file_streams_from_any_source(sandbox, unique):
    data = random.Random(2).randbytes(1_500_000)
    skipped = io.BytesIO(b"skip" + data)
    skipped.seek(4)
    for source in (data, skipped, iter([data[:7], data[7:]])):
        sandbox.files.write(f"/tmp/{unique}", source)
        assert b"".join(sandbox.files.read_chunks(f"/tmp/{unique}")) == data
        sandbox.files.remove(f"/tmp/{unique}")


def test_a_missing_file_is_a_file_not_found_error(sandbox):
    with pytest.raises(FileNotFoundError) as raised:
        sandbox.files.read("/no/such/file")
    assert isinstance(raised.value, berth.MissingFileError)
    assert "/no/such/file" in str(raised.value)


def test_a_user_has_only_its_rights(sandbox, unique):
    sandbox.files.write(f"/tmp/{unique}", "secret", mode=0o600)
    with pytest.raises(berth.BerthError) as raised:
        sandbox.files.read(f"/tmp/{unique}", user="1234")
    assert raised.value.code == "file_denied"


def test_folders_are_made_listed_moved_and_removed(sandbox, unique):
    files, top = sandbox.files, f"/tmp/{unique}"
    assert files.make_folder(f"{top}/a").type == "folder"
    files.write(f"{top}/b", "")
    assert files.move(f"{top}/b", f"{top}/a/c").name == "c"
    assert [entry.name for entry in files.list(top, depth=2)] == ["a", "c"]
    assert files.exists(top)
    files.remove(top, recursive=True)
    assert not files.exists(top)


def test_a_watch_sees_what_follows_it(sandbox, unique):
    sandbox.files.make_folder(f"/tmp/{unique}")
    with sandbox.files.watch(f"/tmp/{unique}") as changes:
        sandbox.files.make_folder(f"/tmp/{unique}/new")
        change = next(changes)
    assert (change.event, change.path) == ("created", "new")
    assert list(changes) == []


def test_a_tree_goes_there_and_back(sandbox, unique, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / "bin").mkdir(parents=True)
    (source / "empty").mkdir()
    (source / "bin/hello").write_text("#!/bin/sh\necho hello\n")
    (source / "bin/hello").chmod(0o755)
    (source / "link").symlink_to("bin/hello")
    sandbox.files.upload(source, f"/tmp/{unique}")
    sandbox.files.upload(source / "bin/hello", f"/tmp/{unique}/single")
    assert sandbox.run("./link && ./single && ln single hard", workdir=f"/tmp/{unique}").stdout == "hello\nhello\n"

    sandbox.files.download(f"/tmp/{unique}", copy)
    assert sorted(path.name for path in copy.iterdir()) == ["bin", "empty", "hard", "link", "single"]
    assert str((copy / "link").readlink()) == "bin/hello"
    sandbox.files.download(f"/tmp/{unique}/hard", tmp_path / "one")
    for path in (copy / "link", copy / "hard", tmp_path / "one"):
        assert (path.read_text(), path.stat().st_mode & 0o100) == ("#!/bin/sh\necho hello\n", 0o100)


def test_a_download_keeps_a_link_out_of_its_folder_and_the_next_does_not_follow_it(shared, unique, tmp_path):
    (tmp_path / "sibling").write_text("untouched")
    shared.run(f"mkdir /tmp/{unique} && ln -s ../sibling /tmp/{unique}/out")
    shared.files.download(f"/tmp/{unique}", tmp_path / "copy")
    assert (tmp_path / "copy/out").is_symlink()
    shared.run(f"rm /tmp/{unique}/out && echo new >/tmp/{unique}/out")
    shared.files.download(f"/tmp/{unique}", tmp_path / "copy")
    assert [(tmp_path / name).read_text() for name in ("sibling", "copy/out")] == ["untouched", "new\n"]


@pytest.mark.parametrize(
    "members",
    [
        [("top/../outside", tarfile.REGTYPE, "")],
        [("outside", tarfile.REGTYPE, "")],
        [("top/link", tarfile.SYMTYPE, "."), ("top/link/file", tarfile.REGTYPE, "")],
        [("top/hard", tarfile.LNKTYPE, "top/../outside")],
        [("top/device", tarfile.CHRTYPE, "")],
    ],
)
def test_a_hostile_archive_is_refused(members, tmp_path):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, kind, target in [("top", tarfile.DIRTYPE, ""), *members]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    data.seek(0)
    with pytest.raises(berth.BerthError, match="is refused"):
        _trees.unpack(data, tmp_path / "copy")
    assert [path for path in tmp_path.rglob("*") if path.name not in ("copy", "link")] == []


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_a_download_goes_only_onto_its_own_kind(shared, unique, tmp_path, kind):
    top, local = f"/tmp/{unique}", tmp_path / "local"
    shared.run(f"mkdir -p {top}/folder && echo text >{top}/file && ln -s elsewhere {top}/link")
    shared.files.download(f"{top}/{kind}", local)
    before = local.lstat()
    for other in {"file", "folder", "link"} - {kind}:
        with pytest.raises(berth.BerthError, match=f"is a {kind}, and the guest's path is a {other}") as raised:
            shared.files.download(f"{top}/{other}", local)
        assert (raised.value.code, local.lstat()) == ("wrong_file_type", before)
    shared.files.download(f"{top}/{kind}", local)
    assert list(tmp_path.iterdir()) == [local]
    assert kind != "link" or str(local.readlink()) == "elsewhere"


def test_what_is_no_data_replaces_no_file(sandbox, unique):
    sandbox.files.write(f"/tmp/{unique}", [b"ke", "pt"])
    for data in ({"a": 1}, {"a"}, [1], 5, None):
        with pytest.raises(TypeError, match="^data .*; give"):
            sandbox.files.write(f"/tmp/{unique}", data)
    assert sandbox.files.read(f"/tmp/{unique}") == b"kept"


def test_nothing_exists_below_a_file(sandbox, unique):
    sandbox.files.write(f"/tmp/{unique}", "")
    assert not sandbox.files.exists(f"/tmp/{unique}/below")
