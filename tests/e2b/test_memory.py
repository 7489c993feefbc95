"""What saves a guest's memory, and so needs the kvm engine."""

import os

import pytest
from e2b import Sandbox, SandboxException, SandboxState

ON_KVM = os.environ["BERTH_ENGINE"] == "kvm"


def answer_of(sandbox, pid):
    handle = sandbox.commands.connect(pid, timeout=0)
    handle.send_stdin("\n")
    return handle.wait().stdout


def check_copies_and_pauses(sandbox):
    handle = sandbox.commands.run("word=kept; echo; read; echo $word", background=True, stdin=True, timeout=0)
    next(iter(handle))
    handle.disconnect()
    [fork] = sandbox.fork(timeout=1000)
    snapshot = sandbox.create_snapshot()
    for copy in fork, Sandbox.create(snapshot.snapshot_id):
        with copy:
            assert copy.traffic_access_token != sandbox.traffic_access_token
            assert answer_of(copy, handle.pid) == "kept\n"
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)

    assert sandbox.pause()
    assert not sandbox.is_running()
    assert answer_of(sandbox.connect(timeout=1000), handle.pid) == "kept\n"

    with Sandbox.create("builtin", lifecycle={"on_timeout": "pause", "auto_resume": True}) as sleeper:
        boot = sleeper.files.read("/proc/sys/kernel/random/boot_id")
        sleeper.set_timeout(0)
        assert sleeper.get_info().state == SandboxState.PAUSED
        assert sleeper.files.read("/proc/sys/kernel/random/boot_id") == boot
        assert sleeper.get_info().state == SandboxState.RUNNING


def check_refusals(sandbox):
    for call in sandbox.pause, sandbox.fork, sandbox.create_snapshot:
        with pytest.raises(SandboxException, match="emulated engine"):
            call()
    with pytest.raises(SandboxException, match="autoPause"):
        Sandbox.create(lifecycle={"on_timeout": "pause"})
    assert sandbox.is_running()


def test_processes_go_on_in_a_fork_a_snapshot_and_after_a_pause_or_that_is_refused(sandbox):
    (check_copies_and_pauses if ON_KVM else check_refusals)(sandbox)
