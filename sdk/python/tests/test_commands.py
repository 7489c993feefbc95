import asyncio
import io
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import berth
from programs import output_of


def joined(chunks):
    return b"".join(chunk.data for chunk in chunks)


def read_until(chunks, wanted):
    seen = b""
    while wanted not in seen:
        seen += next(chunks).data


def test_a_result_has_status_text_and_exact_bytes(sandbox):
    result = sandbox.run(r"printf 'é\377'; echo oops >&2; exit 3")
    assert result == berth.RunResult(3, None, False, False, b"\xc3\xa9\xff", b"oops\n")
    assert (result.stdout, result.stderr) == ("é\ufffd", "oops\n")


def test_a_command_gets_its_variables_folder_and_user(sandbox):
    result = sandbox.run("echo $A $PWD $(id -u)", env={"A": "b c"}, workdir="/tmp", user="1234")
    assert result.stdout == "b c /tmp 1234\n"


def test_a_signal_and_a_timeout_show_as_in_a_shell(sandbox):
    killed = sandbox.run("kill -TERM $$")
    assert (killed.exit_code, killed.signal, killed.timed_out) == (143, 15, False)
    late = sandbox.run(["sleep", "1000"], timeout=0.2)
    assert (late.exit_code, late.timed_out) == (124, True)


def test_a_missing_command_or_process_has_its_own_exception(sandbox):
    with pytest.raises(berth.CommandNotFoundError) as raised:
        sandbox.run(["no-such-command"])
    assert raised.value.code == "command_not_found"
    assert "no-such-command" in raised.value.cause
    with pytest.raises(berth.ProcessNotFoundError) as raised:
        sandbox.process("nobody").info()
    assert raised.value.status == 404


def test_input_comes_from_text_bytes_files_and_iterables(sandbox):
    for source in ["aé", "aé".encode(), io.BytesIO("aé".encode()), io.StringIO("aé"), iter([b"a", b"", "é"])]:
        assert sandbox.run(["cat"], stdin=source).stdout == "aé"
    assert sandbox.run(["cat"], stdin=b"").stdout == ""


def test_input_is_fed_while_output_goes_to_a_callback(sandbox):
    data = random.Random(1).randbytes(12 << 20)
    received = bytearray()
    result = sandbox.run("cat; echo done >&2", stdin=data, on_stdout=received.extend)
    assert (result.stdout_bytes, result.stderr) == (b"", "done\n")
    assert received == data


def test_a_command_may_leave_its_input_unread(sandbox):
    result = sandbox.run(["head", "-c", "3"], stdin=iter(lambda: b"x" * 100_000, None))
    assert (result.exit_code, result.stdout) == (0, "xxx")


def test_a_failing_source_kills_the_command_and_is_raised(sandbox, unique):
    def source():
        yield b"a part"
        raise OSError("the source broke")

    with pytest.raises(OSError, match="the source broke"):
        sandbox.run(["cat"], stdin=source(), id=unique)
    assert sandbox.process(unique).wait().signal == 9


def test_an_abandoned_command_is_killed(sandbox, unique):
    with pytest.raises(ZeroDivisionError):
        sandbox.run(f"echo {unique}; sleep 1000", on_stdout=lambda data: 1 / 0)
    [process] = [process for process in sandbox.processes() if unique in process.command[-1]]
    assert sandbox.process(process.id).wait().signal == 9


def test_one_id_runs_once(sandbox, unique):
    command = f"echo ran >>/tmp/{unique}; cat /tmp/{unique}"
    assert [sandbox.run(command, id=unique).stdout for _ in range(2)] == ["ran\n", "ran\n"]
    sandbox.process(unique).remove()
    assert sandbox.run(command, id=unique).stdout == "ran\nran\n"


def test_a_process_takes_input_from_any_handle_and_gives_output_from_any_offset(sandbox):
    process = sandbox.spawn(["cat"], stdin=True)
    process.write("one ")
    sandbox.process(process.id).write(b"two ")
    process.write("three")
    read_until(process.output(), b"three")
    assert joined(process.output(follow=False)) == b"one two three"
    process.close_input()
    assert process.wait() == berth.ExitStatus(0, None, False, False)
    rest = list(process.output(stdout=4))
    assert (rest[0].stream, rest[0].offset, joined(rest)) == ("stdout", 4, b"two three")
    assert process.info().stdout_bytes == 13
    process.close_input()
    with pytest.raises(berth.InputClosedError):
        process.write("four")


def test_a_wait_times_out_and_the_process_runs_on(sandbox):
    process = sandbox.spawn(["sleep", "1000"])
    with pytest.raises(TimeoutError) as raised:
        process.wait(timeout=0.1)
    assert isinstance(raised.value, berth.WaitTimeoutError)
    assert process.info().state == "running"
    process.signal(signal.SIGTERM)
    assert process.wait().exit_code == 143
    process.kill()


def test_a_terminal_has_a_size_that_can_change(sandbox):
    process = sandbox.spawn("stty size; read line; stty size; sleep 1000", stdin=True, terminal=(24, 80))
    chunks = process.output()
    read_until(chunks, b"24 80")
    process.resize(50, 132)
    process.write("\n")
    read_until(chunks, b"50 132")
    process.kill()
    assert process.wait().signal == 9


def test_a_second_script_attaches_to_the_first_ones_process(shared, unique):
    first = """
        import berth, sys
        berth.Sandbox.connect(sys.argv[1]).spawn(["cat"], id=sys.argv[2], stdin=True).write("first ")
    """
    second = """
        import berth, sys
        process = berth.Sandbox.connect(sys.argv[1]).process(sys.argv[2])
        process.write("second")
        process.close_input()
        print(b"".join(chunk.data for chunk in process.output()).decode(), process.wait().exit_code)
    """
    output_of(first, shared.name, unique)
    assert output_of(second, shared.name, unique) == "first second 0\n"


def test_threads_share_a_handle(shared):
    with ThreadPoolExecutor(8) as threads:
        outputs = list(threads.map(lambda number: shared.run(["echo", str(number)]).stdout, range(24)))
    assert outputs == [f"{number}\n" for number in range(24)]


def test_tasks_share_a_handle_across_event_loops(shared):
    sandbox = asyncio.run(berth.AsyncSandbox.connect(shared.name))

    async def echo(text):
        received = []

        async def source():
            yield text

        async def take(data):
            received.append(data)

        await sandbox.run(["cat"], stdin=source(), on_stdout=take)
        return b"".join(received).decode()

    async def echo_all():
        return await asyncio.gather(*map(echo, "abcdefgh"))

    assert asyncio.run(echo_all()) == list("abcdefgh")


def test_cancelling_a_run_kills_its_command(shared, unique):
    async def cancel():
        sandbox = await berth.AsyncSandbox.connect(shared.name)
        started = asyncio.Event()
        task = asyncio.create_task(sandbox.run(f"echo {unique}; sleep 1000", on_stdout=lambda data: started.set()))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    [process] = [process for process in shared.processes() if unique in process.command[-1]]
    assert shared.process(process.id).wait().signal == 9


def test_an_input_or_a_terminal_of_a_wrong_type_starts_nothing(sandbox, unique):
    for stdin in ({"a": 1}, True, [1]):
        with pytest.raises(TypeError, match="^stdin .*; give"):
            sandbox.run(["cat"], stdin=stdin, id=unique)
    for terminal in ({"rows": 24, "columns": 80}, "24", (24,), (24, "80"), 0):
        with pytest.raises(TypeError, match="rows, columns"):
            sandbox.spawn(["cat"], terminal=terminal, id=unique)
    assert unique not in [process.id for process in sandbox.processes()]


def test_the_default_terminal_is_24_by_80(sandbox):
    process = sandbox.spawn("stty size", terminal=True)
    assert b"".join(chunk.data for chunk in process.output()).split() == [b"24", b"80"]
