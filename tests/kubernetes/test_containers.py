"""How containers begin and end, and what they may do."""

import json

from kube import IDLE, NODES, container, eventually, kubectl, mounts, on_node, outcome

SMALL = {"limits": {"memory": "64Mi"}}


def test_a_job_spreads_over_the_nodes_with_its_logs_and_exit_codes(like_runc):
    script = """i=$JOB_COMPLETION_INDEX; echo out $i; echo err $i >&2
    [ $i != 19 ] || exec dd if=/dev/zero of=/dev/null bs=200M count=1
    exit $((i % 3))"""

    def scenario(namespace):
        labels = {"job": "twenty"}
        spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
        spread["labelSelector"] = {"matchLabels": labels}
        spec = namespace.spec(container(script, resources=SMALL), topologySpreadConstraints=[spread])
        job = {"completions": 20, "parallelism": 20, "completionMode": "Indexed", "backoffLimitPerIndex": 0}
        namespace.apply(
            "Job", "twenty", "batch/v1", spec={**job, "template": {"metadata": {"labels": labels}, "spec": spec}}
        )
        namespace.kubectl("wait", "job/twenty", "--for=condition=Failed", "--timeout=900s")
        pods = namespace.pods()
        assert {pod["spec"]["nodeName"] for pod in pods} == set(NODES)
        return {
            int(pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"]): (
                outcome(pod["status"]["containerStatuses"][0])[:2],
                sorted(namespace.logs(pod["metadata"]["name"]).splitlines()),
            )
            for pod in pods
        }

    ends = [(0, "Completed"), (1, "Error"), (2, "Error")] * 7
    ends[19] = (137, "OOMKilled")
    assert like_runc(scenario) == {index: (ends[index], [f"err {index}", f"out {index}"]) for index in range(20)}


def test_init_containers_a_sidecar_hooks_and_the_grace_period(like_runc):
    def scenario(namespace):
        shared = {"volumeMounts": mounts(work="/work")}
        hook = {"postStart": "echo started >>/work/story", "preStop": "echo stopping >>/work/story"}
        hooks = {name: {"exec": {"command": ["sh", "-c", script]}} for name, script in hook.items()}
        # Its child gets no signal, and so cannot be what ends it.
        main = """sh -c 'trap "echo child >>/work/story" TERM; while true; do sleep 1; done' &
        trap 'sleep 2; cat /work/story >/dev/termination-log; exit 7' TERM; while true; do wait; done"""
        sidecar = container(f"echo sidecar >>/work/story; {IDLE}", "sidecar", restartPolicy="Always", **shared)
        sidecar["startupProbe"] = {"exec": {"command": ["grep", "sidecar", "/work/story"]}, "timeoutSeconds": 30}
        namespace.pod(
            "story",
            container(main, lifecycle=hooks, **shared),
            container("exec sleep 1000", "stubborn"),
            initContainers=[container("echo init >/work/story", "first", **shared), sidecar],
            volumes=[{"name": "work", "emptyDir": {}}],
        )
        namespace.ready("story")
        namespace.kubectl("patch", "pod", "story", "--patch", '{"metadata": {"finalizers": ["test.berth/keep"]}}')
        namespace.kubectl("delete", "pod", "story", "--grace-period=15", "--wait=false")
        namespace.ended("story")
        statuses = namespace.status("story")["containerStatuses"]
        namespace.kubectl("patch", "pod", "story", "--patch", '{"metadata": {"finalizers": null}}')
        return [outcome(status) for status in statuses]

    assert like_runc(scenario) == [(7, "Error", "init\nsidecar\nstarted\nstopping\n"), (137, "Error", "")]


def test_a_container_restarts_on_a_fresh_root_and_a_missing_command_is_a_start_error(like_runc):
    def scenario(namespace):
        script = "ls /mark; touch /mark; echo x >>/work/runs; [ $(wc -l </work/runs) = 2 ]"
        again = container(script, volumeMounts=mounts(work="/work"))
        namespace.pod("again", again, restartPolicy="OnFailure", volumes=[{"name": "work", "emptyDir": {}}])
        namespace.pod("missing", {**container(""), "command": ["/nowhere"]})
        ends = namespace.ended("again"), namespace.ended("missing")
        assert "/nowhere" in ends[1][2]
        return ends[0], namespace.main_status("again")["restartCount"], namespace.logs("again"), ends[1][:2]

    fresh = "ls: /mark: No such file or directory\n"
    assert like_runc(scenario) == ((0, "Completed", ""), 1, fresh, (128, "StartError"))


def test_the_security_context_is_honoured(like_runc):
    script = """exec 2>&1; echo $$$$ $(hostname); id; grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status
    touch /file; touch /tmp/file; echo x >/proc/sys/kernel/core_pattern; unshare -U true; wc -c </proc/timer_list
    mknod /dev/disk b 254 0 && head -c 1 /dev/disk; cat /proc/sys/net/ipv4/ip_local_port_range; true"""
    strict = {
        "runAsUser": 1234,
        "runAsGroup": 99,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    whole = {"supplementalGroups": [5, 6], "sysctls": [{"name": "net.ipv4.ip_local_port_range", "value": "2000 3000"}]}

    def scenario(namespace):
        namespace.pod("strict", container(script, securityContext=strict), securityContext=whole)
        namespace.pod("usual", container(script))
        assert namespace.ended("strict")[0] == namespace.ended("usual")[0] == 0
        return namespace.logs("strict"), namespace.logs("usual")

    confined, usual = like_runc(scenario)
    for line in "1 strict", "uid=1234 gid=99 groups=5(tty),6,99", "NoNewPrivs:\t1", "Seccomp:\t2", "2000\t3000":
        assert line in confined
    assert "/file: Read-only file system" in confined
    assert "/dev/disk: Operation not permitted" in usual


def test_what_a_vm_cannot_give_is_refused_by_name(berth):
    device = {"name": "device", "hostPath": {"path": "/dev/null"}}
    cases = {
        "hostNetwork": {"hostNetwork": True},
        "hostPID": {"hostPID": True},
        "hostIPC": {"hostIPC": True},
        "shareProcessNamespace": {"shareProcessNamespace": True},
    }
    for name, fields in cases.items():
        berth.pod(name.lower(), container(IDLE), **fields)
    berth.pod("device", container(IDLE, volumeMounts=mounts(device="/dev/host")), volumes=[device])
    for name in cases:
        eventually(lambda name=name: name in berth.events(name.lower()))
    assert "the host's device /dev/null" in berth.ended("device")[2]


def test_limits_shape_the_vm_and_statistics_show_the_guests_use(berth):
    script = f"head -c 100m /dev/zero >/dev/shm/file; timeout 3 sh -c 'while :; do :; done'; touch /done; {IDLE}"
    busy = container(script, resources={"limits": {"memory": "1Gi", "cpu": "1500m"}, "requests": {"cpu": "10m"}})
    busy["volumeMounts"] = mounts(shm="/dev/shm")
    busy["readinessProbe"] = {"exec": {"command": ["test", "-e", "/done"]}, "timeoutSeconds": 30, "periodSeconds": 2}
    berth.pod("busy", busy, nodeName="node1", volumes=[{"name": "shm", "emptyDir": {"medium": "Memory"}}])
    berth.ready("busy")
    shown = berth.shell("busy", "nproc; cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max").split()
    assert shown == ["2", str(1 << 30), "150000", "100000"]
    sandbox = json.loads(on_node("node1", f"berth inspect --json {berth.sandbox('busy')}"))
    assert sandbox["labels"]["k8s.pod"] == "busy"
    uid = berth.pods()[0]["metadata"]["uid"]
    for part in "keeper_pid", "vmm_pid":
        assert f"/pod{uid}/berth-" in on_node("node1", f"cat /proc/{sandbox[part]}/cgroup")

    def use():
        pods = json.loads(kubectl("get", "--raw", "/api/v1/nodes/node1/proxy/stats/summary"))["pods"]
        mine = [each for pod in pods if pod["podRef"]["uid"] == uid for each in pod["containers"]]
        return mine and mine[0]["memory"]["workingSetBytes"] > 100 << 20 and mine[0]

    statistics = eventually(use)
    guest = json.loads(on_node("node1", f"berth stats --json {sandbox['name']}"))
    guest = (guest[0] if isinstance(guest, list) else guest)["guest"]
    used = guest["memory_total_bytes"] - guest["memory_available_bytes"]
    assert abs(statistics["memory"]["workingSetBytes"] - used) < 10 << 20
    assert 0 < statistics["cpu"]["usageCoreNanoSeconds"] <= guest["cpu_micros"] * 1000
