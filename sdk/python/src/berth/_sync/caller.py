# Generated from _async/caller.py by generate_sync.py. Do not edit.
"""Makes requests, repeats those that were cut, and turns refusals into exceptions."""

from __future__ import annotations

from typing import Any

from .._errors import BerthError, Cut, protocol_error, server_error
from .._patience import Patience
from .._seam_sync import Tunnel, open_tunnel_stream, sleep
from .._wire import JSON_TYPE, Head, Request, escape, from_json, new_idempotency_key, to_json
from .connection import Connection
from .pool import Pool

_GATEWAY_FAILURES = (502, 503, 504)


class Caller:
    """Calls the routes under one path: the server's, or a sandbox's."""

    def __init__(self, pool: Pool, retry_timeout: float, path: str = "", sandbox_id: str | None = None) -> None:
        self.pool = pool
        self._retry_timeout = retry_timeout
        self._path = path
        self._sandbox_id = sandbox_id
        self._prefix = pool.endpoint.prefix + path
        self._headers = pool.endpoint.headers
        # For each path of input, how many requests were cut, and so may still reach the guest.
        self.strays: dict[str, int] = {}
        if sandbox_id is not None:
            self._headers += f"Berth-Sandbox-Id: {sandbox_id}\r\n"

    def for_sandbox(self, name: str, id: str) -> Caller:
        return Caller(self.pool, self._retry_timeout, f"/sandboxes/{escape(name)}", id)

    def impatient(self) -> Caller:
        """One for cleaning up, which gives up almost at once."""
        return Caller(self.pool, min(self._retry_timeout, 1), self._path, self._sandbox_id)

    def patience(self) -> Patience:
        return Patience(self._retry_timeout)

    def error(self, fields: dict[str, Any], status: int | None = None) -> BerthError:
        return server_error(fields, status, on_handle=self._sandbox_id is not None)

    def get(self, path: str) -> Any:
        return self.call(Request("GET", path))

    def change(self, method: str, path: str, fields: object = None, silence: float | None = None) -> Any:
        """A call that takes effect once, because all its tries have one key."""
        key = new_idempotency_key()
        if fields is None:
            return self.call(Request(method, path, key, silence=silence))
        return self.call(Request(method, path, key + JSON_TYPE, to_json(fields), silence))

    def call(self, request: Request) -> Any:
        """Repeats a request until it is answered. Gives the JSON, or None."""
        patience = self.patience()
        while True:
            try:
                return self.call_once(request)
            except BerthError as error:
                sleep(patience.delay_after(error))

    def call_once(self, request: Request) -> Any:
        connection, _ = self.open(request)
        try:
            body = _read_body(connection)
        finally:
            self.pool.give_back(connection)
        return from_json(body) if body else None

    def open(self, request: Request) -> tuple[Connection, Head]:
        """One try, up to the head of a successful answer. The connection is to be given back to the pool."""
        connection = self.pool.take()
        try:
            return connection, self._ask(connection, request)
        except BaseException as error:
            if isinstance(error, BerthError) and error.status is not None:
                self.pool.give_back(connection)
            else:
                connection.close()
            if isinstance(error, Cut):
                # If the server has died, the idle connections are dead too.
                self.pool.close()
            raise

    def upgrade(self, path: str) -> Tunnel:
        patience = self.patience()
        while True:
            try:
                return self._upgrade_once(Request("POST", path, "Connection: Upgrade\r\nUpgrade: tcp\r\n"))
            except BerthError as error:
                sleep(patience.delay_after(error))

    def _upgrade_once(self, request: Request) -> Tunnel:
        stream = open_tunnel_stream(self.pool.endpoint)
        try:
            head = self._ask(Connection(stream, is_exact=True), request)
            if head.status != 101:
                raise protocol_error("the connection was not upgraded to a tunnel", head.status)
        except BaseException:
            stream.close()
            raise
        return stream.into_tunnel()

    def _ask(self, connection: Connection, request: Request) -> Head:
        method, path, headers, body, connection.silence = request
        head = connection.ask(f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}{headers}", body)
        if head.status >= 300:
            raise self._refusal(head, _read_body(connection))
        return head

    def _refusal(self, head: Head, body: bytearray) -> BerthError:
        if body and (head.get(b"content-type") or b"").startswith(b"application/json"):
            fields = from_json(body)
            if isinstance(fields, dict) and "code" in fields:
                return self.error(fields, head.status)
        cause = f"the answer has status {head.status}: {body[:200].decode(errors='replace')!r}"
        return Cut(cause) if head.status in _GATEWAY_FAILURES else protocol_error(cause, head.status)


def _read_body(connection: Connection) -> bytearray:
    body = bytearray()
    while data := connection.read():
        body += data
    return body
