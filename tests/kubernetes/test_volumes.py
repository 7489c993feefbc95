"""What is copied into a guest, and what is shared with it."""

from kube import IDLE, container, eventually, mounts, on_node


def test_small_mounts_are_there_at_the_start_and_stay_current(like_runc):
    def scenario(namespace):
        namespace.apply("ConfigMap", "settings", data={"colour": "red", "old": "x", "large": "y" * 900_000})
        namespace.apply("Secret", "login", stringData={"password": "sesame"})
        script = """exec 2>&1; cat /settings/colour /login/password /one; echo; wc -c </settings/large
        stat -Lc '%a %u:%g' /login/password; touch /settings/new; grep -c alias /etc/hosts
        ls /var/run/secrets/kubernetes.io/serviceaccount; echo end"""
        places = [
            *mounts(settings="/settings", login="/login"),
            {"name": "settings", "mountPath": "/one", "subPath": "old"},
        ]
        namespace.pod(
            "reader",
            container(f"{script}; {IDLE}", volumeMounts=places),
            hostAliases=[{"ip": "10.1.2.3", "hostnames": ["alias"]}],
            securityContext={"fsGroup": 77},
            volumes=[
                {"name": "settings", "configMap": {"name": "settings"}},
                {"name": "login", "secret": {"secretName": "login", "defaultMode": 0o400}},
            ],
        )
        namespace.ready("reader")
        eventually(lambda: namespace.logs("reader").endswith("end\n"))
        namespace.apply("ConfigMap", "settings", data={"colour": "blue", "added": "z"})
        eventually(lambda: namespace.shell("reader", "echo /settings/*") == "/settings/added /settings/colour\n")
        return (
            namespace.logs("reader").splitlines()[:3],
            namespace.logs("reader"),
            namespace.shell("reader", "cat /settings/*"),
        )

    start, _, updated = like_runc(scenario)
    assert (start, updated) == (["redsesamex", "900000", "440 0:77"], "zblue")


def test_shares_have_true_owners(like_runc):
    def scenario(namespace):
        folder = f"/var/lib/{namespace.name}"
        on_node(
            "node1",
            f"mkdir {folder}; cd {folder}; mkdir -m 777 path claim; install -o 5 -g 6 /dev/null path/old",
        )
        size = {"accessModes": ["ReadWriteOnce"], "storageClassName": namespace.name}
        volume = {**size, "capacity": {"storage": "1Gi"}, "hostPath": {"path": f"{folder}/claim"}}
        namespace.apply("PersistentVolume", namespace.name, spec=volume)
        namespace.apply("PersistentVolumeClaim", "claim", spec={**size, "resources": {"requests": {"storage": "1Gi"}}})
        places = mounts(path="/path", claim="/claim", scratch="/scratch")
        script = """for d in /path /claim /scratch; do mkdir $d/folder; touch $d/file; ln -s file $d/link; done
        chgrp 77 /path/file; chmod 640 /path/file; stat -c '%n %a %u:%g' /path/old /scratch/*"""
        namespace.pod(
            "writer",
            container(script, volumeMounts=places),
            nodeName="node1",
            securityContext={"runAsUser": 1234, "runAsGroup": 99, "fsGroup": 77},
            volumes=[
                {"name": "path", "hostPath": {"path": f"{folder}/path"}},
                {"name": "claim", "persistentVolumeClaim": {"claimName": "claim"}},
                {"name": "scratch", "emptyDir": {}},
            ],
        )
        assert namespace.ended("writer")[0] == 0
        return namespace.logs("writer"), on_node("node1", f"cd {folder}; stat -c '%n %a %u:%g' */*; rm -r {folder}")

    in_guest, on_host = like_runc(scenario)
    assert "/path/old 755 5:6" in in_guest and "/scratch/file 644 1234:77" in in_guest
    assert "path/file 640 1234:77" in on_host and "claim/link 777 1234:99" in on_host
