"""What ends beneath a pod, and what is left when the pods and the chart have gone."""

import json

import pytest
from kube import CHART, IDLE, NODES, attempt, container, eventually, install, kubectl, on_node, outcome, run


def restart(program, while_down=":"):
    """Its supervisor is held, so that it stays down for as long as `while_down` takes."""
    on_node(
        "node1",
        f"""pid=$(cat /run/{program}.pid); supervisor=$(ps -o ppid= $pid); kill -STOP $supervisor; kill $pid
        until ps -o stat= $pid | grep -q Z; do sleep .1; done; {while_down}; kill -CONT $supervisor
        while [ "$(cat /run/{program}.pid)" = $pid ]; do sleep .1; done
        until ctr version >/dev/null 2>&1; do :; done""",
    )


def test_restarts_of_containerd_and_the_kubelet_end_no_pod_and_lose_no_line(berth):
    script = "until [ -e /go ]; do sleep .2; done; seq {}; touch /said; {}"
    # More than a pipe holds; and so little that the container is over while containerd is down.
    scripts = {
        "long": script.format(30000, IDLE),
        "full": script.format(30000, "exit 5"),
        "short": script.format(9, "exit 5"),
    }
    for name, text in scripts.items():
        berth.pod(name, container(text), nodeName="node1")
    for name in scripts:
        berth.ready(name)
    sandboxes = {name: berth.sandbox(name) for name in scripts}
    go = "; ".join(f"berth exec -d {sandbox} touch /go" for sandbox in sandboxes.values())
    restart("containerd", f"{go}; berth wait {sandboxes['short']} {sandboxes['full']} || true")
    restart("kubelet")
    assert berth.ended("short")[0] == berth.ended("full")[0] == 5
    eventually(lambda: on_node("node1", "curl -sk https://localhost:10250/pods || true").count('"long"'))
    eventually(lambda: berth.logs("long").endswith("\n30000\n"))
    for name, last in ("short", 9), ("full", 30000), ("long", 30000):
        assert berth.logs(name).split() == [str(number) for number in range(1, last + 1)]
    assert (berth.sandbox("long"), berth.shell("long", "ls /said")) == (sandboxes["long"], "/said\n")


def test_a_killed_vmm_keeper_or_shim_is_a_failed_container_that_restarts(berth):
    berth.pod("victim", container(IDLE), nodeName="node1", restartPolicy="Always")
    for restarts, part in enumerate(["vmm_pid", "keeper_pid", "shim"], 1):
        berth.ready("victim")
        sandbox = json.loads(on_node("node1", f"berth inspect --json {berth.sandbox('victim')}"))
        pid = sandbox.get(part) or on_node("node1", "pgrep -f '^/opt/berth/bin/containerd-shim-berth-v2 -namespace'")
        on_node("node1", f"kill -9 {pid}")
        eventually(lambda restarts=restarts: berth.main_status("victim")["restartCount"] == restarts)
        # containerd has its own status for a task whose shim it has lost, unless it has cleaned up by then.
        assert outcome(berth.main_status("victim"))[0] in ((137, 255) if part == "shim" else (137,))
    berth.ready("victim")
    eventually(lambda: on_node("node1", "berth ps -aq").split() == [berth.sandbox("victim")])


def leftovers(node):
    return on_node(
        node,
        """pgrep -a 'berth|qemu' | grep -v install-berth || true; pgrep -af '^/opt/berth/bin/containerd-shim' || true
        find /sys/fs/cgroup -name 'berth-*'; find /var/lib/berth/sandboxes -mindepth 1 2>/dev/null || true
        grep berth /proc/mounts | grep -v berth-cluster || true""",
    )


def test_an_images_disk_is_made_once_and_goes_with_the_image(berth):
    def disks():
        on_node("node2", "containerd-shim-berth-v2 collect")
        return set(on_node("node2", "berth images -q").split())

    before = disks()
    archive = f"{__file__.rsplit('/', 3)[0]}/images/kubernetes/archive"
    on_node(
        "node2",
        f"""mkdir -p /run/other/bin; cp /bin/busybox /run/other/bin/sh
        {archive} docker.io/test/other:1 /run/other sh | ctr -n k8s.io images import -; rm -r /run/other""",
    )
    for name in "one", "two":
        berth.pod(name, {**container(":"), "image": "test/other:1"}, nodeName="node2")
    assert berth.ended("one")[0] == berth.ended("two")[0] == 0
    berth.kubectl("delete", "pods", "--all")
    assert len(disks() - before) == 1
    names = "$(ctr -n k8s.io images ls | grep $(ctr -n k8s.io images ls | awk '/other/ {print $3}') | cut -d ' ' -f 1)"
    on_node("node2", f"ctr -n k8s.io images rm --sync {names}")
    eventually(lambda: disks() == before)


def installers_say(words):
    return words in attempt("kubectl", "logs", "--selector=app.kubernetes.io/name=berth-installer").stdout


def test_an_upgrade_that_cannot_boot_a_guest_leaves_the_node_working(berth):
    for node in NODES:
        berth.pod(node, container(IDLE), nodeName=node)
    for node in NODES:
        berth.ready(node)
    run("helm", "upgrade", "berth", CHART, "--reuse-values", "--set=settings.memory=1M")
    eventually(lambda: installers_say("too little memory"))
    for node in NODES:
        berth.pod(f"{node}-later", container("true"), nodeName=node)
        assert berth.ended(f"{node}-later")[0] == 0
    install()


@pytest.mark.parametrize("wrong", [None, "settings.memroy=1G", "containerd.config=/etc/containerd/other.toml"])
def test_nothing_is_left_of_the_pods_and_then_of_the_chart(wrong):
    for node in NODES:
        eventually(lambda node=node: not leftovers(node), 120)
    if wrong:
        run("helm", "upgrade", "berth", CHART, "--reuse-values", f"--set={wrong}")
        eventually(lambda: installers_say("The installer tries again"))
    run("helm", "uninstall", "berth")
    eventually(lambda: not kubectl("get", "pods,runtimeclasses", "--output=name"))
    for node in NODES:
        assert on_node(node, "find /opt /var/lib /etc/containerd -maxdepth 1 -name '*berth*'") == ""
        assert "berth" not in on_node(node, "cat /etc/containerd/config.toml")
        eventually(
            lambda node=node: not on_node(node, "ls /run/containerd/s; grep /run/containerd /proc/mounts || true")
        )
    install()
