import itertools
import os
import random
import time

import pytest

import berth
from berth._frames import EVENT, STDERR, STDOUT, FrameSplitter
from programs import KEY
from proxy import Fate, Proxy, random_fates

CUTS, SIZE = (1000, 64 << 20) if os.environ.get("BERTH_SOAK") else (100, 6 << 20)


@pytest.fixture
def proxy(server):
    with Proxy(server) as running:
        yield running


@pytest.fixture
def through(form, shared, proxy):
    """Gives a handle on the shared sandbox, whose next connections meet the given fates."""

    def connect(fates, **options):
        with form.Client(proxy.url, KEY, **options) as client:
            sandbox = form.Sandbox.connect(shared.name, client=client)
        proxy.fates = iter(fates)
        return sandbox

    return connect


def test_streams_are_exact_through_cuts_and_a_restart(through, proxy, server, shared, unique):
    data = random.Random(3).randbytes(SIZE)
    received = bytearray()
    restarts = []

    def take(piece):
        received.extend(piece)
        if len(received) > SIZE // 2 and not restarts:
            server.kill()
            server.start()
            restarts.append(len(received))

    sandbox = through(random_fates(seed=4, mean=2 * SIZE // CUTS))
    start = time.monotonic()
    result = sandbox.run(f"echo ran >>/tmp/{unique}; cat; echo done >&2", stdin=data, on_stdout=take)
    print(f"{SIZE >> 20} MiB each way through {proxy.cuts} cuts in {time.monotonic() - start:.1f} s")
    assert (result.exit_code, result.stderr, len(received)) == (0, "done\n", SIZE)
    assert received == data
    assert shared.files.read_text(f"/tmp/{unique}") == "ran\n"
    assert proxy.cuts >= CUTS
    assert restarts[0] < SIZE


def test_connections_of_a_few_kib_make_progress(through, proxy):
    data = random.Random(5).randbytes(40_000)
    assert through(itertools.repeat(Fate(total=3000))).run(["cat"], stdin=data).stdout_bytes == data
    assert proxy.cuts >= 26


def test_a_command_whose_answers_are_lost_runs_once(through, proxy, unique):
    sandbox = through([Fate(total=50), Fate(answer=0), Fate(answer=20)])
    assert sandbox.run(f"echo ran >>/tmp/{unique}; cat /tmp/{unique}").stdout == "ran\n"
    assert proxy.cuts == 3


def test_a_change_whose_answer_is_lost_happens_once(through, proxy, shared, unique):
    shared.files.write(f"/tmp/{unique}/old", "")
    assert through([Fate(answer=0)]).files.move(f"/tmp/{unique}/old", f"/tmp/{unique}/new").name == "new"
    assert proxy.cuts == 1


def test_a_wait_survives_cuts(through, proxy, shared):
    process = shared.spawn("exit 7")
    assert through([Fate(answer=0), Fate(answer=30)]).process(process.id).wait().exit_code == 7
    assert proxy.cuts == 2


def test_a_file_is_written_anew_and_read_on_after_cuts(through, proxy, unique):
    data = random.Random(6).randbytes(300_000)
    through([Fate(total=100_000)]).files.write(f"/tmp/{unique}", iter([data]))
    sandbox = through(itertools.repeat(Fate(total=50_000)))
    assert sandbox.files.read(f"/tmp/{unique}", offset=5, length=290_000) == data[5:290_005]
    assert proxy.cuts == 6


def test_a_read_does_not_go_on_in_a_changed_file(through, shared, unique):
    shared.files.write(f"/tmp/{unique}", bytes(100_000))
    chunks = through([Fate(answer=10_000)]).files.read_chunks(f"/tmp/{unique}")
    next(chunks)
    shared.files.write(f"/tmp/{unique}", b"x" * 100_000)
    with pytest.raises(berth.BerthError) as raised:
        list(chunks)
    assert raised.value.code == "file_changed"


def test_a_watch_tells_of_a_restart(through, server, shared, unique):
    shared.files.make_folder(f"/tmp/{unique}")
    with through([]).files.watch(f"/tmp/{unique}") as changes:
        server.kill()
        server.start()
        assert next(changes).event == "overflow"
        shared.files.make_folder(f"/tmp/{unique}/new")
        assert next(changes).path == "new"


def test_events_come_once_through_a_cut(through, proxy, shared):
    for _ in range(3):
        shared.run(["true"])
    before = list(shared.events())
    assert list(through([Fate(answer=1000)]).events())[: len(before)] == before
    assert proxy.cuts == 1


def test_a_silent_connection_is_replaced(through, proxy, monkeypatch):
    for module in (berth._sync.output, berth._async.output):
        monkeypatch.setattr(module, "SILENCE", 1)
    sandbox = through([Fate(answer=2000, falls_silent=True)])
    assert sandbox.run("head -c 5000 /dev/zero").stdout_bytes == bytes(5000)
    assert proxy.cuts == 1


def test_a_call_without_progress_gives_up(through, proxy):
    sandbox = through(itertools.repeat(Fate(total=10)), retry_timeout=0.5)
    with pytest.raises(berth.NoConnectionError, match="no progress for 0.5 s"):
        sandbox.run(["true"])
    assert 2 <= proxy.cuts < 12


def test_frames_split_alike_wherever_they_are_cut():
    frames = [(EVENT, b'{"a":1}'), (STDOUT, b"out"), (STDOUT, b""), (STDERR, b"err"), (EVENT, b"{}")]
    wire = memoryview(b"".join(bytes([kind]) + len(data).to_bytes(4, "big") + data for kind, data in frames))
    for size in range(1, len(wire) + 1):
        splitter = FrameSplitter()
        got = [frame for start in range(0, len(wire), size) for frame in splitter.feed(wire[start : start + size])]
        assert [data for kind, data in got if kind == EVENT] == [b'{"a":1}', b"{}"]
        assert b"".join(data for kind, data in got if kind == STDOUT) == b"out"
        assert b"".join(data for kind, data in got if kind == STDERR) == b"err"
