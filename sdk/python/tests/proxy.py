"""A proxy on loopback that breaks connections."""

import logging
import math
import random
import selectors
import socket
import struct
import threading
from typing import NamedTuple
from urllib.parse import urlsplit

log = logging.getLogger(__name__)


class Fate(NamedTuple):
    """How many bytes a connection carries, in all and from the server, and whether it then resets or falls silent."""

    total: float = math.inf
    answer: float = math.inf
    resets: bool = False
    falls_silent: bool = False


def random_fates(seed, mean):
    """One in five is cut within the heads."""
    chance = random.Random(seed)
    while True:
        longest = 700 if chance.random() < 0.2 else 2 * mean
        yield Fate(total=chance.randint(1, longest), resets=chance.random() < 0.5)


class Proxy:
    """Gives each connection the next of `fates`, and leaves it alone once those have run out."""

    def __init__(self, server, fates=()):
        self.cuts = 0
        self.fates = iter(fates)
        self._server = server
        self._silent = []
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{urlsplit(server.url).scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        for connection in [self._listener, *self._silent]:
            connection.close()

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError as error:
                log.debug("the proxy has ended: %s", error)
                return
            threading.Thread(target=self._serve, args=(client, next(self.fates, Fate())), daemon=True).start()

    def _serve(self, client, fate):
        try:
            with client, socket.create_connection(("127.0.0.1", urlsplit(self._server.url).port)) as server:
                if _relay(client, server, fate):
                    self._cut(client, server, fate)
        except OSError as error:
            log.debug("a connection has ended before its cut: %s", error)

    def _cut(self, client, server, fate):
        with self._lock:
            self.cuts += 1
        if fate.falls_silent:
            self._silent.append(client.dup())
        elif fate.resets:
            for side in (client, server):
                side.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _relay(client, server, fate):
    """True once the fate's bytes are used up, and False if a side closes first."""
    total, answer = fate.total, fate.answer
    with selectors.DefaultSelector() as selector:
        for side, other in ((client, server), (server, client)):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(side, selectors.EVENT_READ, other)
        while True:
            for key, _ in selector.select():
                data = key.fileobj.recv(1 << 16)
                if not data:
                    return False
                room = min(total, answer) if key.fileobj is server else total
                key.data.sendall(data[: min(room, len(data))])
                if len(data) >= room:
                    return True
                total -= len(data)
                if key.fileobj is server:
                    answer -= len(data)
