"""Lets one test drive either form of the SDK."""

import asyncio
import inspect
from typing import Any, NamedTuple

import berth


class Form(NamedTuple):
    Sandbox: Any
    Client: Any


BLOCKING = Form(berth.Sandbox, berth.Client)


def asynchronous(loop: asyncio.AbstractEventLoop) -> Form:
    return Form(Driven(berth.AsyncSandbox, loop), Driven(berth.AsyncClient, loop))


class Driven:
    """An object of the async form with the manners of the blocking one. The loop runs only during its calls."""

    def __init__(self, target, loop):
        self.target = target
        self._loop = loop

    def __getattr__(self, name):
        return self._settle(getattr(self.target, name))

    def __call__(self, *arguments, **keywords):
        plain = {name: value.target if isinstance(value, Driven) else value for name, value in keywords.items()}
        return self._settle(self.target(*arguments, **plain))

    def __enter__(self):
        return self._settle(self.target.__aenter__())

    def __exit__(self, *exception):
        return self._settle(self.target.__aexit__(*exception))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._settle(self.target.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def _settle(self, value):
        if inspect.isawaitable(value):
            value = self._loop.run_until_complete(value)
        if isinstance(value, list):
            return [self._settle(item) for item in value]
        if callable(value) or inspect.isasyncgen(value) or type(value).__module__.startswith("berth._async"):
            return Driven(value, self._loop)
        return value
