"""The control API."""

import json
import os
import uuid
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
from conftest import URL, berth, eventually
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)


def control(method, path, body=None, **headers):
    return httpx.request(
        method, URL + path, json=body, headers={"X-API-Key": os.environ["E2B_API_KEY"], **headers}, timeout=300
    )


def listed(**query):
    pages = Sandbox.list(SandboxQuery(**query), limit=1)
    names = []
    while pages.has_next:
        names += [info.sandbox_id for info in pages.next_items()]
    return names


def test_it_is_an_ordinary_sandbox_and_others_are_not_shown(sandbox):
    berth("create --name other -m 128M builtin")
    assert berth("ps -q --filter label=e2b.template=base") == f"{sandbox.sandbox_id}\n"
    assert listed() == listed(metadata={"team": "a&b =%25/é"}) == [sandbox.sandbox_id]
    assert listed(metadata={"team": "a"}) == listed(state=[SandboxState.PAUSED]) == []
    assert not Sandbox.kill("other")
    berth("rm -f other")
    [metric] = sandbox.get_metrics()
    assert 0 < metric.mem_used < metric.mem_total <= sandbox.get_info().memory_mb << 20


def test_connecting_lengthens_a_timeout_and_never_shortens_it(sandbox):
    before = sandbox.get_info().end_at
    sandbox.connect(timeout=10)
    assert sandbox.get_info().end_at == before
    sandbox.connect(timeout=4000)
    assert sandbox.get_info().end_at > before


def test_a_token_opens_no_other_sandbox_and_a_timeout_holds_while_the_server_is_down(sandbox, server):
    other = Sandbox.create("builtin", network={"allow_public_traffic": False})
    assert listed() == [other.sandbox_id, sandbox.sandbox_id]
    tokens = {"X-Access-Token": sandbox._envd_access_token, "E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    for port, path, status in (49983, "/files?path=/etc/passwd", 401), (49999, "/contexts", 401), (80, "/", 403):
        place = {"E2b-Sandbox-Id": other.sandbox_id, "E2b-Sandbox-Port": str(port)}
        for given in tokens, {}:
            assert httpx.get(URL + path, headers={**place, **given}, timeout=60).status_code == status
    with pytest.raises(AuthenticationException):
        Sandbox.get_info(other.sandbox_id, api_key="e2b_" + sandbox._envd_access_token)
    assert httpx.get(f"{URL}/v1/sandboxes", headers=tokens).status_code == 401

    place = {"E2b-Sandbox-Id": other.sandbox_id, "E2b-Sandbox-Port": "49999"}
    own_traffic = {**place, "E2B-Traffic-Access-Token": other.traffic_access_token}
    assert httpx.post(f"{URL}/execute", headers=own_traffic, timeout=60).status_code == 401

    other.set_timeout(2)
    server.stop()
    eventually(lambda: other.sandbox_id not in berth("ps -aq"))
    server.start()
    assert not other.is_running()


def test_a_pause_without_memory_keeps_the_files_and_a_kill_cuts_a_command():
    with Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}}) as sandbox:
        sandbox.files.write("kept", "text")
        sandbox.set_timeout(0)
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert not sandbox.is_running()
        assert not sandbox.pause(keep_memory=False)
        assert sandbox.connect().files.read("kept") == "text"
        handle = sandbox.commands.run("sleep 1000", background=True, timeout=0)
        assert sandbox.kill()
        with pytest.raises(TimeoutException, match="killed or reached its end of life"):
            handle.wait()


def test_a_paused_sandbox_outlasts_its_timeout_and_a_resumed_one_does_not():
    sandbox = Sandbox.create("builtin", timeout=10)
    deadline = sandbox.get_info().end_at
    assert sandbox.pause(keep_memory=False)
    eventually(lambda: datetime.now(UTC) > deadline)
    berth("prune")
    assert sandbox.get_info().state == SandboxState.PAUSED
    sandbox.connect(timeout=1)
    eventually(lambda: sandbox.sandbox_id not in berth("ps -aq"))


def test_a_snapshot_is_a_template_and_a_create_that_is_repeated_happens_once(sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    for text in "old", "new":
        sandbox.files.write("saved", text)
        assert control("POST", path, {"name": "saved", "memory": False}).status_code == 201
    assert [snapshot.snapshot_id for snapshot in sandbox.list_snapshots().next_items()] == ["saved"]
    body, key = {"templateID": "saved", "envVars": {"NEW": "1"}, "memoryMB": 256}, {"Idempotency-Key": uuid.uuid4().hex}
    with Sandbox.connect(control("POST", "/v2/sandboxes", body, **key).json()["sandboxID"], timeout=2000) as copy:
        deadline = copy.get_info().end_at
        assert control("POST", "/v2/sandboxes", body, **key).json()["sandboxID"] == copy.sandbox_id
        assert copy.get_info().end_at == deadline
        assert copy.commands.run("echo $(cat saved) $NEW $SHARED").stdout == "new 1 sandbox\n"
        assert (copy.get_info().metadata, copy.get_info().memory_mb) == ({}, 256)
    assert [Sandbox.delete_snapshot("saved"), Sandbox.delete_snapshot("saved")] == [True, False]


def test_network_rules_become_the_keepers_policy(sandbox):
    sandbox.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": ["example.com"]})
    network = json.loads(berth(f"inspect --json {sandbox.sandbox_id}"))["network"]
    assert network == {"public": False, "allow": ["example.com"]}
    with pytest.raises(SandboxException, match="--allow-private"):
        sandbox.update_network({"allow_out": ["10.0.0.0/8"]})
    sandbox.update_network({})
    assert json.loads(berth(f"inspect --json {sandbox.sandbox_id}"))["network"] == {"public": False, "allow": []}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"volumeMounts": [{"name": "a", "path": "/a"}]}, "volumeMounts"),
        ({"iam": {"tokens": {}}}, "iam"),
        ({"network": {"rules": {"example.com": []}}}, "network.rules"),
        ({"network": {"egressProxy": {"address": "example.com:1080"}}}, "egressProxy"),
        ({"network": {"maskRequestHost": "a\r\nb"}}, "maskRequestHost"),
        ({"teleport": True}, "teleport"),
        ({"envVars": {"A=B": ""}}, "A=B"),
        ({"cpuCount": 0}, "CPUs"),
        ({"templateID": f"oci:{Path.cwd()}"}, "--allow-image-files"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(body, words):
    answer = control("POST", "/sandboxes", body)
    assert answer.status_code in (400, 403)
    assert words in answer.json()["message"]


def test_the_operators_caps_hold(sandbox, server):
    server.start("--max-sandboxes", "1")
    assert control("POST", "/sandboxes", {}).status_code == 429
    server.start()
