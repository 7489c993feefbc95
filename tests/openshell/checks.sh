# The checks of scripts/openshell-check. `basics` makes the sandbox `main`, which the later ones use.

create() { openshell sandbox create --detach --no-tty --policy policy.yaml --name "$@"; }
inside() { openshell sandbox exec --no-tty -n "$1" -- bash -c "$2"; }
has_phase() { openshell sandbox list | grep -E "^$1 .*$2"; }
is_gone() { ! has_phase "$1" ""; }
no_vm_runs() { [[ $(berth ps --json) == '[]' ]]; }
vm_of() { basename home/sandboxes/"$1"-*; }

check_basics() {
  create main --memory 768Mi -- sleep infinity
  [[ $(inside main 'echo hello') == hello ]]
  has_phase main Ready
  berth inspect --json "$(vm_of main)" | grep '"memory_bytes": 805306368'
  berth channels "$(vm_of main)" | grep egress
}

check_delete() {
  openshell sandbox delete main
  within 60 is_gone main
  no_vm_runs
}

check_files() {
  inside main 'echo kept >/sandbox/file'
  [[ $(berth exec "$(vm_of main)" stat -c %a /opt/openshell/tls/tls.key /) == $'600\n755' ]]
}

check_host_alias() {
  inside main 'curl -sS http://host.openshell.internal:8000/' | grep 'the host'
}

check_credentials() {
  cat >profile.yaml <<EOF
id: bound
display_name: Bound
category: other
credentials: [{ name: token, env_vars: [TOKEN], required: true, auth_style: bearer, header_name: authorization }]
endpoints: [{ host: host.openshell.internal, port: 8001, path: /allowed/**, protocol: rest, access: full, enforcement: enforce }]
binaries: [/usr/bin/curl]
EOF
  openshell provider profile import --file profile.yaml
  openshell provider create --name bound --type bound --credential TOKEN=s3cret
  cat policy.yaml - >bound.yaml <<EOF
  bound:
    name: bound
    endpoints: [{ host: host.openshell.internal, port: 8001, path: '/**', protocol: rest, access: full, enforcement: enforce }]
    binaries: [{ path: /usr/bin/curl }]
EOF
  openshell sandbox create --detach --no-tty --policy bound.yaml --name bound --provider bound -- sleep infinity
  inside bound 'curl -sS -H "Authorization: Bearer $TOKEN" http://host.openshell.internal:8001/allowed/x' | grep 'Bearer s3cret'
  inside bound 'curl -s -w %{http_code} -H "Authorization: Bearer $TOKEN" http://host.openshell.internal:8001/other' | grep '403$'
  [[ $({ berth logs "$(vm_of bound)"; cat gateway.log; } 2>&1) != *s3cret* ]]
  openshell sandbox stop bound
  openshell sandbox delete bound
  within 60 is_gone bound
}

check_inference() {
  openshell provider create --name closed --type openai --credential OPENAI_API_KEY=k --config OPENAI_BASE_URL=http://127.0.0.1:1/v1
  if openshell inference set --provider closed --model m; then false; fi
  openshell inference set --provider closed --model m --no-verify
  openshell provider create --name open --type openai --credential OPENAI_API_KEY=k --config OPENAI_BASE_URL=http://host.openshell.internal:8000/v1
  openshell inference set --provider open --model m --no-verify
  answers() { inside main 'curl -sS https://inference.local/v1/chat/completions --json {\"messages\":[]}' | grep 'the host'; }
  within 60 answers
}

check_transfer() {
  head -c 300000 /dev/urandom >sent
  openshell sandbox upload main sent /sandbox/
  openshell sandbox download main /sandbox/sent back/
  cmp sent back/sent
  timeout 120 openshell sandbox exec --no-tty -n main -- timeout 60 python3 -m http.server 8090 &
  timeout 120 openshell forward start 8090 main &
  trap 'kill $(jobs -p)' EXIT
  within 90 curl -sf -o forwarded 127.0.0.1:8090/sent
  cmp sent forwarded
}

check_containment() {
  inside main 'timeout 3 bash -c "echo >/dev/tcp/192.168.127.254/8000" 2>&1 || true' | grep refused
  inside main 'ls /var/lib 2>&1 || true' | grep 'Permission denied'
  [[ $(inside main 'ulimit -Hc') == 0 && $(inside main 'echo $NO_PROXY') == *localhost* ]]
  if berth logs "$(vm_of main)" 2>&1 | grep -Ei '(landlock|nft|pids).*(unavailable|not found|failed)'; then false; fi
}

check_load() {
  for round in $(seq "${EXECS:-200}"); do
    ((round % 20)) || { sed "s/port: 8000/port: $((8000 + round))/" policy.yaml >next.yaml && openshell policy set main --policy next.yaml; }
    [[ $(inside main "echo $round") == "$round" ]]
  done
}

check_idle() {
  openshell sandbox create --detach --tty --policy policy.yaml --name shell -- bash
  { sleep 125; echo 'echo alive-$((6 * 7)) $TERM'; sleep 12; } | timeout 135 script -qec 'openshell sandbox connect shell' /dev/null >first || true
  grep 'alive-42 xterm' first
  { sleep 8; echo exit; sleep 5; } | timeout 20 script -qec 'openshell sandbox connect shell' /dev/null >second || true
  grep alive-42 second
  within 60 has_phase shell Error
  openshell sandbox delete shell
}

check_lifecycle() {
  openshell sandbox stop main
  has_phase main Stopped
  openshell sandbox start main
  [[ $(inside main 'cat /sandbox/file') == kept ]]
  openshell workspace create --name other
  openshell --workspace other sandbox create --no-keep --no-tty --policy policy.yaml --name main -- sh -c 'sleep 5; ls /sandbox/file 2>&1 || true' | grep 'No such'
  only_one() { [[ $(ls home/sandboxes | grep -c ^main-) == 1 ]]; }
  within 60 only_one
}

check_pull() {
  # A registry that takes connections, and never answers.
  python3 -c 'import signal, socket; listener = socket.create_server(("127.0.0.1", 5001)); held = listener.accept(); open("asked", "w"); signal.pause()' &
  trap 'kill $(jobs -p)' EXIT
  within 10 eval 'ss -Hltn sport 5001 | grep .'
  create pulling --from 127.0.0.1:5001/slow:1 -- true &
  within 60 test -e asked
  timeout 20 openshell sandbox delete pulling
  within 20 is_gone pulling
  [[ $(ls home/sandboxes) != *pulling* ]]
}

check_restart() {
  create halted -- sleep infinity && openshell sandbox stop halted &&
    kill "$gateway" && { wait "$gateway"; start_gateway; } &&
    within 180 has_phase main Ready && has_phase halted Stopped && [[ $(inside main 'cat /sandbox/file') == kept ]]
}

# An attached driver and its sandboxes are the operator's to stop.
check_orphans() {
  [[ $mode == attached ]] && return
  no_driver_runs() { ! grep -aqs -- "--bind-socket.$work/" /proc/[0-9]*/cmdline; }
  for signal in TERM KILL; do
    [[ $signal == TERM ]] || { start_gateway && within 180 has_phase main Ready; } || return
    ! no_vm_runs && ! no_driver_runs && kill -$signal "$gateway" || return
    within 15 eval 'no_vm_runs && no_driver_runs' || return
    wait "$gateway" || true
  done
}
