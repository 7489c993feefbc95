"""Serves the routes of E2B's code interpreter on a guest's loopback, with a Jupyter kernel for each context.

Its arguments are the port and the default folder. It needs only what ipykernel needs.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import ipykernel  # noqa: F401  Without it, fail now and by name.
import zmq
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.session import Session

Json = dict[str, Any]

PORT, DEFAULT_FOLDER = int(sys.argv[1]), sys.argv[2]
LOOK_MILLIS = 200
ALIASES = {"js": "javascript", "ts": "typescript"}
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# These run in a kernel, around a cell that has variables of its own. What the cell itself sets under other names stays.
SET_VARIABLES = """\
def __set(new):
    from os import environ
    old = {{name: environ.get(name) for name in new}}
    environ.update(new)
    def reset():
        for name, value in old.items():
            environ.pop(name, None)
            if value is not None:
                environ[name] = value
    return reset
__reset = __set({!r})"""
RESET_VARIABLES = "__reset(); del __set, __reset"
# As in E2B, a result that is a list or a dictionary comes as JSON too, if it can.
START_UP = """\
def __as_json(value):
    import json
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None
get_ipython().display_formatter.formatters["application/json"].for_type(dict, __as_json)
get_ipython().display_formatter.formatters["application/json"].for_type(list, __as_json)
del __as_json"""
REQUEST_NUMBER = "Berth-Request"
# The requests whose clients have left, as berth's server tells.
ABANDONED: deque[str] = deque(maxlen=1024)


class RefusedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class KernelDiedError(Exception):
    pass


def kernel_command(language: str) -> list[str]:
    if language == "python":
        return [sys.executable, "-m", "ipykernel_launcher", "--HistoryManager.enabled=False", "-f", "{connection_file}"]
    for name, kernel in KernelSpecManager().get_all_specs().items():
        if language in (name, kernel["spec"]["language"].lower()):
            return [word.replace("{resource_dir}", kernel["resource_dir"]) for word in kernel["spec"]["argv"]]
    raise RefusedError(400, f"this template has no kernel for the language {language!r}; install one for Jupyter")


class Kernel:
    """One thread at a time may use it. Any may kill it."""

    def __init__(self, command: list[str], cwd: str) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="kernel-")
        stem = f"{self.folder.name}/socket"
        self.session = Session(key=uuid.uuid4().hex.encode())
        file, ports = write_connection_file(f"{stem}.json", ip=stem, transport="ipc", key=self.session.key)
        self.process = subprocess.Popen(
            [word.replace("{connection_file}", file) for word in command],
            cwd=cwd,
            env={**os.environ, "JPY_PARENT_PID": str(os.getpid())},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.requests = zmq.Context.instance().socket(zmq.DEALER)
        self.outputs = zmq.Context.instance().socket(zmq.SUB)
        self.outputs.subscribe(b"")
        for socket, port in (self.requests, ports["shell_port"]), (self.outputs, ports["iopub_port"]):
            socket.linger = 0
            # With a limit, a slow client would lose output.
            socket.rcvhwm = 0
            socket.connect(f"ipc://{stem}-{port}")

    def wait_until_heard(self) -> None:
        """What a kernel publishes before the subscription has reached it is lost."""
        while not self.outputs.poll(LOOK_MILLIS):
            self.session.send(self.requests, "kernel_info_request", {})
            while not self.requests.poll(LOOK_MILLIS):
                self.check_alive()
            self.session.recv(self.requests)

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise KernelDiedError(f"the kernel ended with status {self.process.returncode}, and its state is lost")

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if self.process.poll() is None:
                os.killpg(self.process.pid, number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.requests.close()
        self.outputs.close()
        self.folder.cleanup()

    def run(self, code: str, *, silent: bool = False, has_left: Callable[[], bool] = bool) -> Iterator[Json]:
        """Yields the kernel's messages until it is idle. If the client leaves, the code is interrupted."""
        content = {"code": code, "silent": silent, "user_expressions": {}, "allow_stdin": False, "stop_on_error": False}
        request = self.session.send(self.requests, "execute_request", {**content, "store_history": not silent})
        has_begun = is_interrupted = False
        while True:
            if has_begun and not is_interrupted and has_left():
                self.signal(signal.SIGINT)
                is_interrupted = True
            if self.requests.poll(0):
                self.session.recv(self.requests)
            if not self.outputs.poll(LOOK_MILLIS):
                self.check_alive()
                continue
            _, message = self.session.recv(self.outputs)
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if message["content"].get("execution_state") == "idle":
                return
            has_begun = has_begun or message["msg_type"] == "execute_input"
            yield message


def result(data: Json, is_main: bool) -> Json:
    known = {FORMATS[kind]: value for kind, value in data.items() if kind in FORMATS}
    extra = {kind: value for kind, value in data.items() if kind not in FORMATS}
    text = known.get("text", "")
    # E2B gives a string without its quotes.
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        known["text"] = text[1:-1]
    return {"type": "result", "is_main_result": is_main, "extra": extra, **known}


def error(name: str, value: str, traceback: str = "") -> Json:
    return {"type": "error", "name": name, "value": value, "traceback": COLOURS.sub("", traceback)}


def event_of(message: Json) -> Json | None:
    kind, content = message["msg_type"], message["content"]
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind in ("execute_result", "display_data"):
        return result(content["data"], kind == "execute_result")
    if kind == "error":
        return error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    return None


def events(messages: Iterator[Json]) -> Iterator[Json]:
    return filter(None, map(event_of, messages))


class Context:
    """Its kernel starts at its first use, and again after it has died."""

    def __init__(self, language: str, cwd: str) -> None:
        if not os.path.isdir(cwd):
            raise RefusedError(400, f"there is no folder {cwd!r}; make it, or name another cwd")
        self.id = str(uuid.uuid4())
        self.language, self.cwd = language, cwd
        self.command = kernel_command(language)
        self.turn = threading.Lock()
        self.kernel: Kernel | None = None

    def describe(self) -> Json:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def reset(self) -> None:
        """Whatever runs in it fails."""
        if kernel := self.kernel:
            kernel.signal(signal.SIGKILL)
        with self.turn:
            self.drop_kernel()

    def drop_kernel(self) -> None:
        if self.kernel:
            self.kernel.close()
        self.kernel = None

    def execute(self, code: str, variables: Json, has_left: Callable[[], bool]) -> Iterator[Json]:
        with self.turn:
            try:
                if not self.kernel:
                    self.kernel = Kernel(self.command, self.cwd)
                    self.kernel.wait_until_heard()
                    if self.language == "python":
                        yield from events(self.kernel.run(START_UP, silent=True))
                if not has_left():
                    yield from self.run(self.kernel, code, variables, has_left)
            except (KernelDiedError, OSError) as death:
                self.drop_kernel()
                yield error("DeadKernelError", str(death))

    @staticmethod
    def run(kernel: Kernel, code: str, variables: Json, has_left: Callable[[], bool]) -> Iterator[Json]:
        if variables:
            told = list(events(kernel.run(SET_VARIABLES.format(variables), silent=True)))
            yield from told
            if any(event["type"] == "error" for event in told):
                return
        yield from events(kernel.run(code, has_left=has_left))
        if variables:
            yield from events(kernel.run(RESET_VARIABLES, silent=True))


class Contexts:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_id: dict[str, Context] = {}
        self.defaults: dict[str, Context] = {}

    @staticmethod
    def language(name: str | None) -> str:
        name = (name or "python").lower()
        return ALIASES.get(name, name)

    def add(self, language: str | None, cwd: str | None) -> Context:
        context = Context(self.language(language), os.path.join(DEFAULT_FOLDER, cwd) if cwd else DEFAULT_FOLDER)
        self.by_id[context.id] = context
        return context

    def default(self, name: str | None) -> Context:
        language = self.language(name)
        with self.lock:
            if language not in self.defaults or self.defaults[language].id not in self.by_id:
                self.defaults[language] = self.add(language, None)
            return self.defaults[language]

    def get(self, context_id: str) -> Context:
        if context := self.by_id.get(context_id):
            return context
        raise RefusedError(404, f"context {context_id!r} was not found; create another")


CONTEXTS = Contexts()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self) -> None:
        self.close_connection = True
        try:
            self.route(self.command, self.path.strip("/").split("/"))
        except RefusedError as refusal:
            self.answer(refusal.status, {"code": refusal.status, "message": str(refusal)})

    do_GET = do_POST = do_DELETE = serve

    def route(self, method: str, path: list[str]) -> None:
        if (method, path) == ("POST", ["execute"]):
            self.execute(self.fields(code=str, context_id=str, language=str, env_vars=dict))
        elif (method, path) == ("POST", ["interrupt"]):
            ABANDONED.append(self.headers.get(REQUEST_NUMBER, ""))
            self.answer(200, None)
        elif (method, path) == ("GET", ["health"]):
            self.answer(200, "OK")
        elif (method, path) == ("GET", ["contexts"]):
            self.answer(200, [context.describe() for context in list(CONTEXTS.by_id.values())])
        elif (method, path) == ("POST", ["contexts"]):
            fields = self.fields(language=str, cwd=str)
            self.answer(200, CONTEXTS.add(fields.get("language"), fields.get("cwd")).describe())
        elif (method, path[0], len(path)) == ("DELETE", "contexts", 2):
            context = CONTEXTS.get(path[1])
            CONTEXTS.by_id.pop(context.id, None)
            context.reset()
            self.answer(200, None)
        elif (method, path[0], path[2:]) == ("POST", "contexts", ["restart"]):
            CONTEXTS.get(path[1]).reset()
            self.answer(200, None)
        else:
            raise RefusedError(404, f"the interpreter has no route {method} {self.path}")

    def fields(self, **types: type) -> Json:
        try:
            body = dict(json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or b"{}"))
        except (TypeError, ValueError) as wrong:
            raise RefusedError(400, f"the body is no JSON object: {wrong}") from None
        given = {name: value for name, value in body.items() if value is not None}
        for name, value in given.items():
            if not isinstance(value, types.get(name, ())):
                raise RefusedError(400, f"berth does not honour `{name}` as it was sent; leave it out")
        return given

    def answer(self, status: int, value: object) -> None:
        body = json.dumps(value).encode()
        with suppress(ConnectionError):
            self.begin(status, "Content-Length", str(len(body)))
            self.wfile.write(body)

    def begin(self, status: int, framing: str, value: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header(framing, value)
        self.end_headers()

    def execute(self, fields: Json) -> None:
        if "context_id" in fields and "language" in fields:
            raise RefusedError(400, "give a context or a language, and not both")
        by_id = "context_id" in fields
        context = CONTEXTS.get(fields["context_id"]) if by_id else CONTEXTS.default(fields.get("language"))
        variables = fields.get("env_vars", {})
        if variables and context.language != "python":
            raise RefusedError(400, "berth honours `envs` only for Python; set them in the code")
        self.begin(200, "Transfer-Encoding", "chunked")
        for event in context.execute(fields.get("code", ""), variables, self.has_left):
            self.send_chunk(json.dumps(event) + "\n")
        self.send_chunk(json.dumps({"type": "end_of_execution"}) + "\n")
        self.send_chunk("")

    def has_left(self) -> bool:
        return self.headers.get(REQUEST_NUMBER) in ABANDONED

    def send_chunk(self, text: str) -> None:
        # The code has to be seen to its end also for a client that has left.
        with suppress(ConnectionError):
            self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 128


CONTEXTS.default("python")
server = Server(("127.0.0.1", PORT), Handler)
print("ready", flush=True)
server.serve_forever()
