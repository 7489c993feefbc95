"""Commands and terminals."""

import asyncio
import json

import pytest
from conftest import berth, eventually
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    PtySize,
    TimeoutException,
)


def test_a_command_runs_as_user_with_sudo_and_all_its_variables(sandbox):
    script = "echo $(id -un) $USER $PWD $SHARED $OWN $E2B_SANDBOX_ID $(sudo id -un) $(sudo -Hu nobody A=b printenv A)"
    output = sandbox.commands.run(script, envs={"OWN": "call"}).stdout
    assert output == f"user user /home/user sandbox call {sandbox.sandbox_id} root b\n"
    assert sandbox.commands.run("echo $(id -u) $PWD", user="root").stdout == "0 /root\n"
    with pytest.raises(CommandExitException):
        sandbox.commands.run("sudo true", user="nobody", cwd="/")


@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("-i echo '$HOME' 'a  b;' && sudo -s umask", "/root a  b;\n0022"),
        ("-g nogroup sh -c 'id -un; id -gn'", "user\nnogroup"),
        ("""A="it's" -u '#65534' B=2 sh -c 'echo $A $B $(id -un)'""", "it's 2 nobody"),
        ("-EH printenv SHARED HOME", "sandbox\n/root"),
    ],
)
def test_the_stand_in_for_sudo_takes_its_options(sandbox, words, output):
    assert sandbox.commands.run(f"sudo {words}").stdout == f"{output}\n"


def test_each_failure_is_its_own_exception(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; echo err >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "out\n", "err\n")
    with pytest.raises(AuthenticationException, match="ghost"):
        sandbox.commands.run("true", user="ghost")
    with pytest.raises(InvalidArgumentException, match="/nowhere.*`cwd`"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 1234", timeout=1)
    eventually(lambda: not any("sleep 1234" in process.args for process in sandbox.commands.list()))


def test_a_background_command_is_listed_and_killed(sandbox):
    handle = sandbox.commands.run("sleep 1000", background=True, envs={"A": "b"}, cwd="/tmp", timeout=0)
    [listed] = [process for process in sandbox.commands.list() if process.pid == handle.pid]
    assert (listed.cmd, listed.args[-1], listed.envs, listed.cwd) == ("/bin/bash", "sleep 1000", {"A": "b"}, "/tmp")
    assert [handle.kill(), handle.kill()] == [True, False]
    with pytest.raises(CommandExitException) as failure:
        handle.wait()
    assert failure.value.exit_code == -1


def test_input_that_is_sent_at_once_all_arrives(sandbox):
    async def count():
        same = await AsyncSandbox.connect(sandbox.sandbox_id)
        handle = await same.commands.run("wc -c", background=True, stdin=True, timeout=0)
        await asyncio.gather(*(handle.send_stdin(b"x" * 100_000) for _ in range(8)))
        await handle.close_stdin()
        return (await handle.wait()).stdout

    assert asyncio.run(count()) == "800000\n"


def test_a_terminal_is_resized_and_joined_again(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    terminal.disconnect()
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    again = sandbox.pty.connect(terminal.pid, timeout=0)
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    screen = []
    assert again.wait(on_pty=screen.append).exit_code == 0
    assert b"30 100" in b"".join(screen)


def test_a_restart_of_the_server_ends_no_process_and_loses_no_output(sandbox, server):
    script = "echo first; until [ -e /tmp/go ]; do sleep .1; done; echo unread; cat"
    handle = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    assert next(iter(handle))[0] == "first\n"
    server.stop()
    name = sandbox.sandbox_id
    [process] = [process for process in json.loads(berth(f"procs --json {name}")) if process["pid"] == handle.pid]
    berth(f"exec {name} touch /tmp/go")
    eventually(lambda: berth(f"logs {name}/{process['id']}") == "first\nunread\n")
    server.start()
    again = sandbox.commands.connect(handle.pid, timeout=0)
    again.send_stdin("later")
    again.close_stdin()
    assert again.wait().stdout == "later"
    berth(f"exec {name} rm /tmp/go")
