"""The chart, and a namespace for each test. `scripts/cluster` provides the cluster."""

import os
import uuid

import pytest
from kube import Namespace, install


@pytest.fixture(scope="session", autouse=True)
def chart():
    assert "CLUSTER" in os.environ, "run these with scripts/cluster"
    install()


@pytest.fixture
def namespaces():
    made = []

    def make(runtime):
        made.append(Namespace(f"{runtime}-{uuid.uuid4().hex[:6]}", runtime))
        return made[-1]

    yield make
    for namespace in made:
        namespace.delete()


@pytest.fixture
def berth(namespaces):
    return namespaces("berth")


@pytest.fixture
def like_runc(namespaces):
    """Runs a scenario under both runtimes, and returns what it has seen, which must be the same."""

    def compare(scenario):
        expected = scenario(namespaces("runc"))
        assert scenario(namespaces("berth")) == expected
        return expected

    return compare
