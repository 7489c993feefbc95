"""A guest's ports, and the way of pointing that needs no URL."""

import os
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from conftest import ADDRESS, URL
from e2b import Sandbox
from websockets.sync.client import connect

SERVER = r"""
import base64, hashlib, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            accept = base64.b64encode(hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
            self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
            self.wfile.write(b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
            size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
            text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
            self.wfile.write(bytes([0x81, size]) + text.upper() + b"\x88\x00")
            return
        self.send_response(200)
        self.end_headers()
        token = self.headers["E2B-Traffic-Access-Token"]
        self.wfile.write(f"{self.path} {dict(self.headers)['Host']} {token}\n".encode())
        if self.path == "/slow":
            self.wfile.write(input().encode())
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
print("listening", flush=True)
server.serve_forever()
"""


def serve(sandbox):
    handle = sandbox.commands.run('python3 -c "$CODE"', envs={"CODE": SERVER}, background=True, stdin=True, timeout=0)
    assert next(iter(handle))[0].startswith("listening")
    return handle


def trust():
    return ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"])


def browser():
    return httpx.Client(proxy=URL, verify=trust(), timeout=120)


def test_a_port_is_reached_with_streams_and_websockets(sandbox):
    host = sandbox.get_host(8000)
    assert host == f"8000-{sandbox.sandbox_id}.berth.localhost:3000"
    assert "not open" in browser().get(f"https://{host}").json()["message"]
    handle = serve(sandbox)
    for scheme in "http", "https":
        curl = ["curl", "-sS", "--cacert", os.environ["NODE_EXTRA_CA_CERTS"], f"{scheme}://{host}/v1/a?b"]
        assert subprocess.check_output(curl, text=True) == f"/v1/a?b {host} None\n"
    with browser().stream("GET", f"https://{host}/slow") as response:
        lines = response.iter_lines()
        assert next(lines).startswith("/slow")
        handle.send_stdin("rest\n")
        assert list(lines) == ["rest"]
    with connect(f"wss://{host}", ssl=trust(), proxy=URL, open_timeout=120) as websocket:
        websocket.send("hello")
        assert websocket.recv() == "HELLO"
    handle.kill()


def test_a_private_port_takes_its_token_and_the_guest_sees_a_masked_host():
    with Sandbox.create(network={"allow_public_traffic": False, "mask_request_host": "localhost:${PORT}"}) as sandbox:
        serve(sandbox)
        url = f"https://{sandbox.get_host(8000)}"
        assert browser().get(url).status_code == 403
        answer = browser().get(url, headers={"e2b-traffic-access-token": sandbox.traffic_access_token})
        assert answer.text == "/ localhost:8000 None\n"


def test_the_sdk_works_by_domain_and_proxy_alone(sandbox, server):
    server.start("--e2b-domain", "berth.test")
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_URL")}
    script = f"from e2b import Sandbox; print(Sandbox.connect({sandbox.sandbox_id!r}).commands.run('id -un').stdout)"
    output = subprocess.check_output([sys.executable, "-c", script], env={**variables, "HTTPS_PROXY": URL}, text=True)
    server.start()
    assert output.strip() == "user"


@pytest.mark.parametrize("target", [ADDRESS, "xberth.localhost:443"])
def test_the_proxy_leads_nowhere_else(target):
    with socket.create_connection(("127.0.0.1", 3000)) as connection:
        connection.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 403"
