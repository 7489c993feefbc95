import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import berth
from berth import _program
from programs import KEY, Server, output_of, script, wait_until
from proxy import Fate, Proxy

FIRST_ERROR = """
    import berth
    try:
        berth.Client().info()
    except berth.NoConnectionError as error:
        print(error)
"""


def executable(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def command_line(process):
    """The words of a process, or none if it has ended."""
    try:
        return (process / "cmdline").read_bytes().split(b"\0")
    except (FileNotFoundError, ProcessLookupError):
        return []


def servers_of(pid):
    wanted = [b"--end-with", str(pid).encode(), b""]
    return [int(process.name) for process in Path("/proc").glob("[0-9]*") if command_line(process)[-3:] == wanted]


def test_the_private_server_comes_back_and_ends_with_the_script(home):
    source = """
        import berth, sys
        for _ in sys.stdin:
            print(berth.Client().info().version)
    """
    with script(source) as process:
        print(file=process.stdin, flush=True)
        version = process.stdout.readline()
        [first] = servers_of(process.pid)
        assert os.getsid(first) == first
        os.kill(first, signal.SIGKILL)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == version
        [second] = servers_of(process.pid)
        assert second != first
        assert process.communicate() == ("", "")
    wait_until(lambda: not servers_of(process.pid))


def test_a_server_that_does_not_start_is_quoted(tmp_path):
    program = executable(tmp_path / "broken", "#!/bin/sh\necho 'the home is full' >&2\nexit 125\n")
    assert "did not start: the home is full" in output_of(FIRST_ERROR, BERTH_PROGRAM=program, BERTH_URL=None)


def test_the_program_on_the_path_is_never_the_console_script(tmp_path, monkeypatch):
    executable(tmp_path / "ours/berth", f"#!{sys.executable}\nfrom berth._program import main\nmain()\n")
    real = executable(tmp_path / "real/berth", "#!/bin/sh\n")
    monkeypatch.setattr(_program, "BUNDLED", tmp_path / "absent")
    monkeypatch.delenv("BERTH_PROGRAM", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}/ours:{tmp_path}/real")
    assert _program.find_program() == real
    monkeypatch.setenv("PATH", f"{tmp_path}/ours")
    with pytest.raises(berth.NoConnectionError, match="set BERTH_URL"):
        _program.find_program()


def test_the_console_script_becomes_the_program(home):
    assert output_of("from berth._program import main; main()", "--version").startswith("berth ")


def test_the_variables_choose_a_server_and_proxies_are_ignored(server, tmp_path):
    source = "import berth; print(berth.Sandbox.list({'no': 'such'}))"
    variables = {"BERTH_PROGRAM": str(tmp_path / "absent"), "http_proxy": "unusable://", "no_proxy": ""}
    assert output_of(source, BERTH_URL=server.url, BERTH_API_KEY=KEY, **variables) == "[]\n"


def test_a_server_that_was_never_there_fails_at_once(form, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{unused.getsockname()[1]}", f"unix://{tmp_path}/absent"):
            with pytest.raises(ConnectionError, match=f"^cannot connect to {url}"):
                form.Client(url).info()


def test_refusals_have_their_own_exceptions(form, shared, tmp_path):
    with Server("--max-sandboxes", "1") as server:
        with pytest.raises(berth.AuthenticationError):
            form.Client(server.url, "the-wrong-key-altogether").info()
        with pytest.raises(berth.LimitError):
            form.Sandbox.create("builtin", net="none", client=form.Client(server.url, KEY))
    with Server() as server, pytest.raises(berth.NotAllowedError):
        mounts = [{"type": "bind", "source": tmp_path, "target": "/host"}]
        form.Sandbox.create("builtin", net="none", mounts=mounts, client=form.Client(server.url, KEY))


def test_a_refusal_is_heard_during_a_large_upload(form, shared, server):
    sandbox = form.Sandbox.connect(shared.name, client=form.Client(server.url, KEY))
    with pytest.raises(berth.BerthError) as raised:
        sandbox.files.write("/tmp/refused", bytes(32 << 20), user="nobody-at-all")
    assert raised.value.code == "no_such_user"


def test_an_exception_crosses_processes():
    copy = pickle.loads(pickle.dumps(berth.MissingFileError("no file", "no_such_file", "make it", 404)))
    assert (type(copy), str(copy), copy.status) == (berth.MissingFileError, "no file; make it", 404)


def test_https_needs_a_trusted_certificate_and_resumes(form, shared, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extension = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *extension, "-out", cert, "-keyout", key], check=True, capture_output=True)
    fates = [Fate(answer=100), Fate(total=100_000)]
    with Server("--tls-cert", cert, "--tls-key", key) as server, Proxy(server, fates) as proxy:
        with pytest.raises(berth.NoConnectionError, match="certificate verify failed"):
            form.Client(server.url, KEY).info()
        sandbox = form.Sandbox.connect(shared.name, client=form.Client(proxy.url, KEY, ca_file=cert))
        data = os.urandom(300_000)
        assert sandbox.run(["cat"], stdin=data).stdout_bytes == data
        assert proxy.cuts == 2


def test_volumes_are_made_listed_and_removed(form, unique):
    volumes = form.Client().volumes
    assert volumes.create(unique, size="64M").size_bytes == 64 << 20
    assert volumes.get(unique) in volumes.list()
    volumes.remove(unique)
    assert unique not in [volume.name for volume in volumes.list()]


@pytest.fixture(scope="module")
def greeter(shared):
    """A port that speaks first, and answers again after the end of its input."""
    process = shared.spawn(["nc", "-ll", "-p", "7000", "-e", "sh", "-c", "echo hello; wc -c"])
    wait_until(lambda: ":1B58 " in shared.run("cat /proc/net/tcp*").stdout)
    yield 7000
    process.kill()


def test_a_tunnel_is_a_socket(shared, greeter):
    with shared.tunnel(greeter) as tunnel, tunnel.makefile("rb") as answer:
        tunnel.sendall(b"four")
        tunnel.shutdown(socket.SHUT_WR)
        assert answer.read() == b"hello\n4\n"


def test_an_async_tunnel_is_a_reader_and_a_writer(shared, greeter):
    async def talk():
        sandbox = await berth.AsyncSandbox.connect(shared.name)
        reader, writer = await sandbox.tunnel(greeter)
        writer.write(b"four")
        writer.write_eof()
        answer = await reader.read()
        writer.close()
        await writer.wait_closed()
        return answer

    assert asyncio.run(talk()) == b"hello\n4\n"


def test_a_tunnel_to_a_closed_port_is_refused(sandbox):
    with pytest.raises(berth.BerthError) as raised:
        sandbox.tunnel(7001)
    assert raised.value.code == "connection_refused"
