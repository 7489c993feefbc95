"""Drives `berth mcp` with the official client. The end-to-end tests run it, in a folder of their own."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import asynccontextmanager
from pathlib import Path

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

OPTIONS = ["--image", "builtin", "-v", "./given:/given:ro", "--max-sandboxes", "2"]


class Tools:
    def __init__(self, session):
        self.session = session

    async def ok(self, tool, **arguments):
        result = await self.session.call_tool(tool, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def refused(self, words, tool, **arguments):
        result = await self.session.call_tool(tool, arguments)
        assert result.is_error and words in result.content[0].text, result.content


@asynccontextmanager
async def server(options):
    script = 'echo $$ >server.pid; exec berth mcp "$@"'
    parameters = StdioServerParameters(command="sh", args=["-c", script, "sh", *options], env=dict(os.environ))
    async with stdio_client(parameters) as streams, ClientSession(*streams) as session:
        await session.initialize()
        yield Tools(session)


def names():
    return sorted(subprocess.check_output(["berth", "ps", "-aq"], text=True).split())


async def until_only(expected):
    while names() != expected:
        await asyncio.sleep(0.5)


async def processes(tools):
    ran = await tools.ok("run", sandbox="a", command="cat /given/file; echo é >&2; exit 3")
    assert (ran["stdout"], ran["stderr"], ran["exit_code"]) == ("shared", "é\n", 3)

    whole = "".join(f"é{number}\n" for number in range(1, 10001))
    ran = await tools.ok("run", sandbox="a", command="seq 10000 | sed s/^/é/", wait_seconds=300)
    head, offset, tail = re.split(r"\n\[bytes (\d+) to \d+ are left out; .*\]\n", ran["stdout"])
    assert whole.startswith(head) and whole.endswith(tail) and len(ran["stdout"]) < 17000
    offset = int(offset)
    while offset < ran["stdout_bytes"]:
        page = await tools.ok("read_output", sandbox="a", process=ran["process"], stdout_offset=offset)
        head, offset = head + page["stdout"], page["next_stdout_offset"]
    assert head == whole

    ran = await tools.ok("run", sandbox="a", command="tr a-z A-Z", stdin=True, wait_seconds=0)
    assert ran["state"] == "running"
    await tools.ok("send_input", sandbox="a", process=ran["process"], text="one\n")
    await tools.ok("send_input", sandbox="a", process=ran["process"], text="two\n", close=True)
    read = await tools.ok("read_output", sandbox="a", process=ran["process"], wait_seconds=300)
    assert (read["stdout"], read["exit_code"]) == ("ONE\nTWO\n", 0)
    assert (await tools.ok("run", sandbox="a", command="sleep 999", timeout_seconds=0.2))["timed_out"]
    ran = await tools.ok("run", sandbox="a", command="sleep 999", wait_seconds=0)
    where = {"sandbox": "a", "process": ran["process"]}
    await tools.ok("kill_process", **where)
    assert (await tools.ok("read_output", **where, wait_seconds=300))["exit_code"] == 137


async def files(tools):
    where = {"sandbox": "a", "path": "/www/index.html"}
    await tools.ok("write_file", **where, content="a\r\nb\r\na\r\n")
    await tools.refused("occurs 2 times", "edit_file", **where, old_text="a", new_text="c")
    edits = [("a\nb", "c\nd"), ("\na\n", "\ne\n")]
    await asyncio.gather(*(tools.ok("edit_file", **where, old_text=old, new_text=new) for old, new in edits))
    assert (await tools.ok("read_file", **where))["content"] == "c\r\nd\r\ne\r\n"
    listed = await tools.ok("list_files", sandbox="a", path="/www")
    assert listed["entries"] == [{"path": "/www/index.html", "type": "file", "size": 9}]
    await tools.refused("no_such_file", "read_file", sandbox="a", path="/none")
    await tools.refused("file_denied", "write_file", sandbox="a", path="/given/new", content="")

    await tools.ok("run", sandbox="a", command="httpd -p 8000 -h /www")
    url = (await tools.ok("expose_port", sandbox="a", port=8000))["url"]
    assert urllib.request.urlopen(url).read() == b"c\r\nd\r\ne\r\n"


async def main():
    Path("given").mkdir()
    Path("given/file").write_text("shared")
    async with server(OPTIONS) as tools:
        documented = set(re.findall(r"^\| `(\w+)` \|", Path(sys.argv[1]).read_text(), re.MULTILINE))
        assert {tool.name for tool in (await tools.session.list_tools()).tools} == documented
        await tools.refused("unknown field", "create_sandbox", net="public")
        await tools.refused("no_such_sandbox", "run", sandbox="s", command="true")
        await tools.ok("create_sandbox", name="a")
        await processes(tools)
        await files(tools)
        await tools.ok("create_sandbox", name="kept", keep=True)
        await tools.refused("limit_reached", "create_sandbox")
    await until_only(["kept", "s"])

    async with server(["--image", "builtin"]) as tools:
        assert (await tools.ok("list_sandboxes"))["sandboxes"] == []
        await tools.ok("create_sandbox", name="b")
        os.kill(int(Path("server.pid").read_text()), signal.SIGKILL)
        await until_only(["kept", "s"])

    async with server(OPTIONS) as tools:
        assert [one["sandbox"] for one in (await tools.ok("list_sandboxes"))["sandboxes"]] == ["kept"]
        await tools.ok("remove_sandbox", sandbox="kept")
    assert names() == ["s"]


asyncio.run(main())
