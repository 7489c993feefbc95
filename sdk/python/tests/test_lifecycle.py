import asyncio
import os
import signal
import time

import pytest

import berth
from programs import Server, inspect, output_of, sandbox_names, script, wait_until

SMALL = {"net": "none", "memory": "128M"}
HOARD = "exec dd if=/dev/zero of=/dev/null bs=100M count=1"


def test_an_unknown_option_is_a_type_error(form, sandbox):
    with pytest.raises(TypeError, match="'memroy'"):
        form.Sandbox.create("builtin", memroy="1G")
    with pytest.raises(TypeError, match="'hostname'"):
        sandbox.update(hostname="other")


def test_a_missing_sandbox_is_not_a_lost_one(form):
    with pytest.raises(berth.SandboxNotFoundError) as raised:
        form.Sandbox.connect("nobody")
    assert (raised.value.code, raised.value.status) == ("no_such_sandbox", 404)
    assert raised.value.remedy in str(raised.value)
    assert not isinstance(raised.value, berth.SandboxLostError)


def test_a_sandbox_is_updated_and_found_by_label(form, sandbox, unique):
    assert sandbox.update(labels={unique: "a b"}, ttl=9000).ttl_seconds == 9000
    assert [found.id for found in form.Sandbox.list(labels={unique: "a b", "suite": None})] == [sandbox.id]
    assert form.Sandbox.list(labels={unique: "other"}) == []
    info = sandbox.update(remove_labels=[unique], ttl=None)
    assert (unique in info.labels, info.ttl_seconds) == (False, None)


def test_a_sandbox_tells_of_its_use(sandbox, unique):
    sandbox.run(["true"], id=unique)
    assert sandbox.stats().host_disk_bytes > 0
    assert unique in [channel.process for channel in sandbox.channels(all=True)]
    ended = (event.id for event in sandbox.events(follow=True) if event.event == "process_ended")
    assert unique in ended


def test_a_with_on_a_connected_handle_removes_nothing(sandbox):
    with sandbox:
        assert sandbox.pause().state == "paused"
        assert sandbox.resume().state == "running"
    assert sandbox.run(["true"]).exit_code == 0


def test_a_sandbox_meets_each_kind_of_end(form):
    with form.Sandbox.create("builtin", keep_output=0, **SMALL) as sandbox:
        starved = sandbox.run(HOARD)
        assert (starved.oom_killed, starved.exit_code) == (True, 137)

        flood = sandbox.spawn("head -c 10000000 /dev/zero")
        flood.wait()
        with pytest.raises(berth.OutputGoneError):
            list(flood.output())
        tail = list(flood.output(stdout=None))
        assert tail[0].offset + sum(len(chunk.data) for chunk in tail) == 10_000_000

        sleeper = sandbox.spawn(["sleep", "1000"])
        vmm = inspect(sandbox.name)["vmm_pid"]
        with pytest.raises(berth.SandboxLostError):
            sandbox.run("printf x; sleep 1000", on_stdout=lambda data: os.kill(vmm, signal.SIGKILL))
        with pytest.raises(berth.SandboxLostError):
            sleeper.wait()
        with pytest.raises(berth.SandboxLostError):
            sandbox.run(["true"])
    assert sandbox.name not in sandbox_names()
    with pytest.raises(berth.SandboxLostError) as raised:
        sandbox.info()
    assert isinstance(raised.value, berth.SandboxNotFoundError)


def test_a_disk_is_forked_snapshotted_and_committed(home, unique):
    client = berth.Client()
    with berth.Sandbox.create("builtin", **SMALL) as sandbox:
        sandbox.files.write("/kept", "kept")
        with sandbox.fork(unique, disk_only=True) as fork:
            assert (fork.name, fork.files.read_text("/kept")) == (unique, "kept")

        snapshot = sandbox.snapshot(unique, disk_only=True)
        assert snapshot.name in [listed.name for listed in client.snapshots.list()]
        with berth.Sandbox.restore(unique, name=unique) as restored:
            assert restored.files.read_text("/kept") == "kept"
            with pytest.raises(berth.SandboxRemovedError):
                fork.remove()
        client.snapshots.remove(unique)

        image = sandbox.commit(f"{unique}:1", changes=["ENV A=b"])
        assert image.id in [listed.id for listed in client.images.list()]
        client.images.remove(f"{unique}:1")
        assert image.id not in [listed.id for listed in client.images.list()]

        assert sandbox.stop(grace=1).state == "stopped"
        assert sandbox.start().state == "running"
        assert sandbox.files.read_text("/kept") == "kept"


def test_memory_is_forked_and_suspended_only_on_kvm(sandbox):
    if os.environ.get("BERTH_ENGINE", sandbox.info().engine) != "kvm":
        for call in (sandbox.fork, sandbox.suspend):
            with pytest.raises(berth.UnsupportedError):
                call()
        return
    process = sandbox.spawn(["cat"], stdin=True)
    process.write("before ")
    with sandbox.fork() as fork:
        assert fork.suspend().suspended
        assert fork.resume().state == "running"
        twin = fork.process(process.id)
        twin.write("after")
        twin.close_input()
        assert b"".join(chunk.data for chunk in twin.output()) == b"before after"
    process.close_input()
    assert b"".join(chunk.data for chunk in process.output()) == b"before "


def test_a_killed_script_loses_only_the_sandbox_of_its_block(home, unique):
    source = """
        import berth, sys
        berth.Sandbox.create("builtin", name=sys.argv[1], net="none", memory="128M")
        with berth.Sandbox.create("builtin", net="none", memory="128M") as sandbox:
            print(sandbox.name)
            input()
    """
    with script(source, unique) as process:
        name = process.stdout.readline().strip()
        assert name in sandbox_names()
        process.kill()
    print(f"gone {wait_until(lambda: name not in sandbox_names()):.1f} s after the kill")
    # Its lease from the boot is older than the one that has just lapsed.
    assert inspect(unique)["state"] == "running"
    berth.Sandbox.connect(unique).remove()


def test_a_block_survives_a_restart_of_the_server_and_a_blocked_loop(home, tmp_path):
    async def outlast(server):
        client = berth.AsyncClient(server.url)
        async with await berth.AsyncSandbox.create("builtin", client=client, **SMALL) as sandbox:
            server.kill()
            server.start()
            time.sleep(15)  # Longer than the lease.
            assert (await sandbox.run("echo alive")).stdout == "alive\n"
        return sandbox.name

    with Server("--socket", tmp_path / "s") as server:
        assert asyncio.run(outlast(server)) not in sandbox_names()


def test_a_forked_child_has_its_own_connections_and_removes_nothing(home):
    source = """
        import berth, os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with berth.Sandbox.create("builtin", net="none", memory="128M") as sandbox:
            child = os.fork()
            for _ in range(5):
                assert sandbox.run(["echo", str(child)]).stdout == f"{child}\\n"
            if child == 0:
                sys.exit()
            print(os.waitpid(child, 0)[1], sandbox.info().state)
    """
    assert output_of(source) == "0 running\n"
