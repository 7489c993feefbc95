# Sets up and starts a gateway for scripts/openshell-check, in its working folder.

prepare() {
  cp "$program" berth
  berth serve --install drivers
  mkdir -p image/blobs/sha256
  ln -s "$tree" image/layer.tar
  printf '{"rootfs": {"diff_ids": ["sha256:%s"]}}' "$(sha256sum <"$tree" | cut -c 1-64)" >image/config.json
  echo '[{"Config": "config.json", "RepoTags": ["debian:local"], "Layers": ["layer.tar"]}]' >image/manifest.json
  berth load image

  openshell-gateway generate-certs --output-dir pki
  openssl genpkey -algorithm Ed25519 -out signing.pem
  openssl pkey -in signing.pem -pubout -out public.pem
  echo test >kid
  install -D -m 600 -t .config/openshell/gateways/test/mtls pki/ca.crt pki/client/tls.{crt,key}
  echo '{"name": "test", "gateway_endpoint": "https://127.0.0.1:17670", "is_remote": false, "gateway_port": 17670}' \
    >.config/openshell/gateways/test/metadata.json
  cat >gateway.toml <<EOF
[openshell]
version = 1
[openshell.gateway]
bind_address = "127.0.0.1:17670"
compute_drivers = ["$([[ $mode == managed ]] && echo vm || echo berth)"]
tls = { cert_path = "$work/pki/server/tls.crt", key_path = "$work/pki/server/tls.key", client_ca_path = "$work/pki/ca.crt" }
mtls_auth = { enabled = true }
gateway_jwt = { signing_key_path = "$work/signing.pem", public_key_path = "$work/public.pem", kid_path = "$work/kid", gateway_id = "test", ttl_secs = 0 }
[openshell.drivers.berth]
socket_path = "$work/driver.sock"
[openshell.drivers.vm]
grpc_endpoint = "https://127.0.0.1:17670"
driver_dir = "$work/drivers"
state_dir = "$work/state"
default_image = "debian:local"
vcpus = 1
mem_mib = 1024
guest_tls_ca = "$work/pki/ca.crt"
guest_tls_cert = "$work/pki/client/tls.crt"
guest_tls_key = "$work/pki/client/tls.key"
EOF
  cat >policy.yaml <<EOF
version: 1
filesystem_policy:
  include_workdir: true
  read_only: [/usr, /lib, /proc, /dev/urandom, /etc]
  read_write: [/sandbox, /tmp, /dev/null]
landlock: { compatibility: hard_requirement }
process: { run_as_user: sandbox, run_as_group: sandbox }
network_policies:
  host:
    name: host
    endpoints: [{ host: host.openshell.internal, port: 8000, allowed_ips: [192.168.0.0/16] }]
    binaries: [{ path: /usr/bin/curl }]
EOF
  # Answers any request with its Authorization header.
  for port in 8000 8001; do
    python3 -c 'import http.server as web, json, sys
class Echo(web.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"from": "the host", "authorization": self.headers.get("Authorization")}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    do_POST = do_GET
web.HTTPServer(("127.0.0.1", int(sys.argv[1])), Echo).serve_forever()' $port &
  done
  if [[ $mode == attached ]]; then
    publish_supervisor
    BERTH_SUPERVISOR='' BERTH_SUPERVISOR_IMAGE=127.0.0.1:5000/supervisor:1 berth serve --bind-socket driver.sock --allow-same-uid-peer --openshell-endpoint https://127.0.0.1:17670 \
      --state-dir state --default-image debian:local --vcpus 1 --mem-mib 1024 \
      --guest-tls-ca pki/ca.crt --guest-tls-cert pki/client/tls.crt --guest-tls-key pki/client/tls.key &
  fi
}

publish_supervisor() {
  echo "{version: 0.1, storage: {filesystem: {rootdirectory: $work/registry}}, http: {addr: '127.0.0.1:5000'}}" >registry.yaml
  docker-registry serve registry.yaml &
  umoci init --layout supervisor
  umoci new --image supervisor:1
  umoci insert --image supervisor:1 "$BERTH_SUPERVISOR" /openshell-sandbox
  within 30 curl -s 127.0.0.1:5000
  skopeo copy -q --dest-tls-verify=false oci:supervisor:1 docker://127.0.0.1:5000/supervisor:1
}

# Waits for what happens by itself: within SECONDS COMMAND...
within() {
  local end=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < end)) || return 1
    sleep 1
  done
}

connected() { [[ $(openshell status 2>/dev/null) == *Connected* ]]; }

start_gateway() {
  openshell-gateway --config gateway.toml --db-url "sqlite:$work/gateway.db?mode=rwc" >>gateway.log 2>&1 &
  gateway=$!
  within 240 eval 'connected || ! kill -0 $gateway' && connected
}
