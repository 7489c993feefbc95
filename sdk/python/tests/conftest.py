"""The tests use the program in BERTH_PROGRAM, and a home of their own unless BERTH_HOME is set."""

import asyncio
import os
import shutil
import tempfile

import pytest

import berth
import forms
from programs import Server, cli, sandbox_names


@pytest.fixture(scope="session")
def home():
    if not os.environ.get("BERTH_PROGRAM"):
        pytest.fail("set BERTH_PROGRAM to the berth program")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("BERTH_URL", raising=False)
        patch.delenv("BERTH_API_KEY", raising=False)
        own_home = None if os.environ.get("BERTH_HOME") else tempfile.mkdtemp(prefix="berth-")
        if own_home:
            patch.setenv("BERTH_HOME", own_home)
        before = set(sandbox_names())
        yield
        for name in set(sandbox_names()) - before:
            cli("rm", "-f", name)
        if own_home:
            shutil.rmtree(own_home)


@pytest.fixture(params=["sync", "async"])
def form(request, home):
    if request.param == "sync":
        yield forms.BLOCKING
        return
    loop = asyncio.new_event_loop()
    yield forms.asynchronous(loop)
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.run_until_complete(loop.shutdown_default_executor())
    loop.close()


@pytest.fixture(scope="session")
def shared(home):
    """The one sandbox of all tests that leave it running."""
    return berth.Sandbox.create("builtin", net="none", memory="256M", labels={"suite": f"python-{os.getpid()}"})


@pytest.fixture
def sandbox(form, shared):
    return form.Sandbox.connect(shared.name)


@pytest.fixture
def unique():
    return f"t{os.urandom(5).hex()}"


@pytest.fixture
def server(home):
    with Server() as running:
        yield running
