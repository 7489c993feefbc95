import gzip
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import berth

OCI = "application/vnd.oci.image"


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def descriptor(kind, data):
    return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}


def image_files(marker):
    """What a registry serves for an image of one empty file, by the last part of its path."""
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(marker))
    layer = gzip.compress(tar.getvalue())
    rootfs = {"type": "layers", "diff_ids": [digest(tar.getvalue())]}
    config = json.dumps({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}).encode()
    parts = {"config": descriptor("config.v1+json", config), "layers": [descriptor("layer.v1.tar+gzip", layer)]}
    manifest = json.dumps({"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", **parts}).encode()
    return {"": b"{}", "latest": manifest, **{digest(data): data for data in (manifest, config, layer)}}


@pytest.fixture
def registry(unique):
    files = image_files(unique)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = files.get(self.path.rpartition("/")[2])
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Type", f"{OCI}.manifest.v1+json")
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body or b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_pull_tells_of_its_progress_and_its_failure(form, registry):
    images = form.Client().images
    steps = []
    image = images.pull(f"{registry}/tiny:latest", on_progress=steps.append)
    assert image.name == f"{registry}/tiny:latest"
    assert steps and all(step.stage for step in steps)
    images.remove(image.name)
    with pytest.raises(berth.BerthError) as raised:
        images.pull(f"{registry}/tiny:absent")
    assert raised.value.code == "no_such_image"
