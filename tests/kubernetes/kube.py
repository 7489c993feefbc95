"""kubectl, and the parts of manifests."""

import json
import os
import subprocess
import time
from pathlib import Path

NODES = ["node1", "node2"]
CHART = Path(__file__).parents[2] / "images/kubernetes/chart"
ENGINE = os.environ.get("CLUSTER_ENGINE", "emulated")
PATIENCE = 600
# As PID 1, a shell obeys only the signals that it traps.
IDLE = "trap exit TERM; while true; do sleep 1000 & wait; done"


def attempt(*command, input=None):
    return subprocess.run(command, input=input or "", capture_output=True, text=True, timeout=PATIENCE)


def run(*command, input=None):
    done = attempt(*command, input=input)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def kubectl(*arguments, input=None):
    return run("kubectl", *arguments, input=input)


def on_node(node, script):
    return run("on-node", node, "sh", "-ec", f"PATH=/opt/berth/bin:$PATH; {script}")


def eventually(look, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (seen := look()):
        assert time.monotonic() < deadline, "it did not come to pass"
        time.sleep(0.5)
    return seen


def install():
    values = {
        "image": "test/berth:1",
        "settings": {"engine": ENGINE},
        "containerd": {"restart": "kill $(cat /run/containerd.pid)"},
    }
    # The lab has one CPU, which ten pods of the usual overhead fill.
    values["overhead"] = {"cpu": "10m"} if ENGINE == "kvm" else {"cpu": "10m", "memory": "384Mi"}
    kubectl("label", "--overwrite", "node", *NODES, "berth/runtime=true")
    run("helm", "upgrade", "--install", "berth", CHART, "--values", "-", input=json.dumps(values))
    kubectl("rollout", "status", "daemonset/berth-installer", f"--timeout={PATIENCE}s")


def container(script, name="main", **fields):
    return {"name": name, "image": "test/busybox:1", "command": ["sh", "-c", script], **fields}


def mounts(**paths):
    return [{"name": name, "mountPath": path} for name, path in paths.items()]


def outcome(status):
    """What the API server says of a container that has ended, apart from times and ids."""
    ended = status["state"].get("terminated") or status["lastState"]["terminated"]
    return ended["exitCode"], ended["reason"], ended.get("message", "")


class Namespace:
    def __init__(self, name, runtime):
        self.name, self.runtime = name, runtime
        kubectl("create", "namespace", name)
        eventually(lambda: self.kubectl("get", "serviceaccounts", "--output=name"))

    def delete(self):
        self.kubectl("delete", "deployments,jobs,pods", "--all", "--grace-period=1")
        eventually(lambda: not self.pods())
        kubectl("delete", "namespace", self.name, "--wait=false")

    def command(self, *arguments):
        return ["kubectl", "--namespace", self.name, *arguments]

    def kubectl(self, *arguments, input=None):
        return run(*self.command(*arguments), input=input)

    def apply(self, kind, name, version="v1", **fields):
        manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("apply", "--server-side", "--filename=-", input=json.dumps(manifest))

    def spec(self, *containers, **fields):
        """The runtime class is the one line in which the two runtimes' manifests differ."""
        runtime = {"runtimeClassName": "berth"} if self.runtime == "berth" else {}
        return {"containers": containers, "restartPolicy": "Never", **runtime, **fields}

    def pod(self, name, *containers, **fields):
        self.apply("Pod", name, spec=self.spec(*containers, **fields))

    def pods(self):
        return json.loads(self.kubectl("get", "pods", "--output=json"))["items"]

    def status(self, pod):
        return json.loads(self.kubectl("get", "pod", pod, "--output=json"))["status"]

    def main_status(self, pod):
        return self.status(pod).get("containerStatuses", [{}])[0]

    def wait(self, pod, condition):
        self.kubectl("wait", f"pod/{pod}", f"--for={condition}", f"--timeout={PATIENCE}s")

    def ready(self, pod):
        self.wait(pod, "condition=Ready")

    def ended(self, pod):
        eventually(lambda: self.status(pod)["phase"] in ("Succeeded", "Failed"))
        return outcome(self.main_status(pod))

    def logs(self, pod, *options):
        return self.kubectl("logs", pod, *options)

    def shell(self, pod, script, *options):
        return self.kubectl("exec", pod, *options, "--", "sh", "-c", script)

    def events(self, pod):
        selector = f"--field-selector=involvedObject.name={pod}"
        return self.kubectl("get", "events", selector, "--output=jsonpath={.items[*].message}")

    def sandbox(self, pod):
        """The name of its first container's."""
        return self.main_status(pod)["containerID"].removeprefix("containerd://")[:13]
