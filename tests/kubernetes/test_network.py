"""A pod's address, its probes, and Services."""

from kube import IDLE, attempt, container, eventually

# It tells each client its address.
SERVER = r"""mkdir -p /tmp/cgi-bin; echo page >/tmp/index.html
printf '#!/bin/sh\necho; echo $REMOTE_ADDR' >/tmp/cgi-bin/peer; chmod +x /tmp/cgi-bin/peer
httpd -p 0.0.0.0:80 -h /tmp"""


def fetch(namespace, pod, url, *options):
    done = attempt(*namespace.command("exec", pod, *options, "--", "wget", "-qO-", url))
    return done.stdout.strip() if done.returncode == 0 else None


def test_probes_follow_what_listens(like_runc):
    def scenario(namespace):
        for name, probe in {"tcp": {"tcpSocket": {"port": 80}}, "http": {"httpGet": {"port": 80}}}.items():
            probe |= {"periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 20}
            namespace.pod(name, container(IDLE, readinessProbe=probe))
        seen = []
        for name in "tcp", "http":
            eventually(lambda name=name: "connection refused" in namespace.events(name))
            seen.append(namespace.main_status(name)["ready"])
            namespace.shell(name, f"({SERVER}) >/dev/null 2>&1")
            namespace.ready(name)
            namespace.shell(name, "killall httpd")
            namespace.wait(name, "condition=Ready=false")
        return seen

    assert like_runc(scenario) == [False, False]


def test_a_failing_liveness_probe_restarts_the_container(like_runc):
    def scenario(namespace):
        probe = {"exec": {"command": ["test", "!", "-e", "/sick"]}, "periodSeconds": 1, "timeoutSeconds": 30}
        namespace.pod("patient", container(IDLE, livenessProbe=probe), restartPolicy="Always")
        namespace.ready("patient")
        namespace.shell("patient", "touch /sick")
        eventually(lambda: namespace.main_status("patient")["restartCount"])
        namespace.ready("patient")
        return namespace.main_status("patient")["restartCount"]

    assert like_runc(scenario) == 1


def test_a_pods_containers_share_localhost_and_its_address(like_runc):
    def scenario(namespace):
        server = container(f"{SERVER}; httpd -p 127.0.0.1:81 -h /tmp; {IDLE}", "server")
        namespace.pod("pair", container(IDLE), server, nodeName="node1")
        namespace.ready("pair")
        address = namespace.status("pair")["podIP"]
        assert f"inet {address}/" in namespace.shell("pair", "ip address show eth0")
        eventually(lambda: fetch(namespace, "pair", "localhost:81"))
        seen = [fetch(namespace, "pair", url) for url in ("127.0.0.1/cgi-bin/peer", "localhost:82", f"{address}:81")]
        from_node = [attempt("on-node", "node1", "curl", "-s", f"{address}:{port}").stdout for port in (80, 81)]
        return seen, fetch(namespace, "pair", f"{address}/cgi-bin/peer") == address, from_node

    assert like_runc(scenario) == (["127.0.0.1", None, None], True, ["page\n", ""])


def test_a_deployment_answers_a_runc_pod_on_the_other_node_and_calls_it_back_by_name(like_runc):
    def scenario(namespace):
        def deploy(name, spec):
            labels = {"app": name}
            template = {"metadata": {"labels": labels}, "spec": spec}
            namespace.apply(
                "Deployment", name, "apps/v1", spec={"selector": {"matchLabels": labels}, "template": template}
            )
            namespace.apply("Service", name, spec={"selector": labels, "ports": [{"port": 8000, "targetPort": 80}]})

        server = container(f"{SERVER}; {IDLE}", readinessProbe={"tcpSocket": {"port": 80}, "periodSeconds": 1})
        deploy("web", namespace.spec(server, nodeName="node1", restartPolicy="Always"))
        deploy("peer", {"containers": [server], "nodeName": "node2"})
        namespace.kubectl("wait", "deployments", "--all", "--for=condition=Available", "--timeout=600s")
        address = {pod["metadata"]["labels"]["app"]: pod["status"]["podIP"] for pod in namespace.pods()}
        inward = eventually(lambda: fetch(namespace, "deployment/peer", "web:8000/cgi-bin/peer"))
        outward = eventually(lambda: fetch(namespace, "deployment/web", "peer:8000/cgi-bin/peer"))
        return inward == address["peer"], outward == address["web"]

    assert like_runc(scenario) == (True, True)
