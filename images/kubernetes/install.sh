#!/bin/sh
# Installs berth on the node that it runs on, and removes it again when it is told to end. It needs hostPID.
# The chart sets CONTAINERD_CONFIG, RESTART_CONTAINERD and SETTINGS.
set -u
node=/proc/1/root
prefix=/opt/berth
stage=/opt/berth.new
shim=$prefix/bin/containerd-shim-berth-v2
home=/var/lib/berth
config=$node$CONTAINERD_CONFIG
first='# berth: from here on, its chart writes and removes these lines'
last='# berth: up to here'

on_node() {
  nsenter -t 1 -m -u -i -n -- env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root "$@"
}

fail() {
  echo "$*" >&2
  exit 1
}

is_config_in_use() {
  for pid in $(pidof containerd); do
    named=$(tr '\0=' '  ' <"/proc/$pid/cmdline" | sed -En 's/.* --?(c|config) ([^ ]*).*/\2/p')
    [ "${named:-/etc/containerd/config.toml}" != "$CONTAINERD_CONFIG" ] || return 0
  done
  return 1
}

# The new programs and settings boot a guest before they take the place of any that work.
stage_files() {
  rm -rf "${node:?}$stage"
  mkdir -p "$node$stage"
  cp -a /berth/. "$node$stage"
  printf 'home = "%s"\n%s\n' "$home" "$SETTINGS" >"$node$stage/lib/berth/config.toml"
  on_node BERTH_HOME="$stage/home" "$stage/bin/berth" run --net none builtin true ||
    fail "This node boots no guest with the chart's settings."
  rm -r "${node:?}$stage/home"
}

# Each file arrives by a rename, since pods may be running the one before it.
move_files() {
  (cd "$node$stage" && find . ! -type d) | while read -r file; do
    mkdir -p "$(dirname "$node$prefix/$file")"
    mv "$node$stage/$file" "$node$prefix/$file"
  done
}

own_config() {
  [ -f "$config" ] || return 0
  if grep -qx "$first" "$config" && grep -qx "$last" "$config"; then
    sed "/^$first\$/,/^$last\$/d" "$config"
  else
    cat "$config"
  fi
}

config_with_runtime() {
  own_config | awk 1
  echo "$first"
  case $(own_config | sed -n 's/^[[:space:]]*version *= *\([0-9]*\).*/\1/p' | head -n 1) in
    2) plugin=io.containerd.grpc.v1.cri ;;
    3 | 4) plugin=io.containerd.cri.v1.runtime ;;
    *)
      if own_config | grep -q '^[[:space:]]*[^#[:space:]]'; then
        fail "$CONTAINERD_CONFIG has no \`version = 2\` or later; migrate it with \`containerd config dump\`."
      fi
      plugin=io.containerd.grpc.v1.cri
      echo 'version = 2'
      ;;
  esac
  # containerd has its default runtime only for as long as the file names none.
  if ! own_config | grep -q '^[^#]*\.containerd\.runtimes'; then
    printf '[plugins."%s".containerd.runtimes.runc]\n  runtime_type = "io.containerd.runc.v2"\n' "$plugin"
    echo '  options = {SystemdCgroup = false}'
  fi
  # containerd 1.6 does not always heed runtime_path, and every version takes a path as the type.
  cat <<END
[plugins."$plugin".containerd.runtimes.berth]
  runtime_type = "$shim"
  privileged_without_host_devices = true
$last
END
}

# An empty config is no file.
replace_config() {
  mv "$1" "$config" && { [ -s "$config" ] || rm "$config"; } && on_node sh -c "$RESTART_CONTAINERD"
}

# $1 is the function that prints the new config, and $2 something that containerd must then find in it.
reconfigure() {
  mkdir -p "$(dirname "$config")"
  [ ! -f "$config" ] || cp -p "$config" "$config.berth-new"
  "$1" >"$config.berth-new"
  if cmp -s "$config.berth-new" "$config" && [ ! -e "$config.berth-old" ]; then
    return
  fi
  on_node containerd --config "$CONTAINERD_CONFIG.berth-new" config dump | grep -q "$2" ||
    fail "containerd does not take $CONTAINERD_CONFIG with berth's change. Remove from it any runtime named berth, and" \
      "any import that has a section for the CRI."
  # It is there until containerd has restarted, so that an installer which dies in between tries again.
  touch -a "$config"
  [ -e "$config.berth-old" ] || cp -p "$config" "$config.berth-old"
  if ! replace_config "$config.berth-new"; then
    replace_config "$config.berth-old" || echo "The config is as it was." >&2
    fail "containerd did not restart; name a command for that in the chart's containerd.restart."
  fi
  rm "$config.berth-old"
}

install() {
  is_config_in_use || fail "No containerd here runs with $CONTAINERD_CONFIG; correct the chart's containerd.config."
  stage_files
  move_files
  reconfigure config_with_runtime "$shim"
  touch /ready
  echo "berth is installed in $prefix."
}

uninstall() {
  [ -e "$node$shim" ] || return 0
  is_config_in_use || fail "berth stays on this node, since no containerd here runs with $CONTAINERD_CONFIG."
  on_node "$shim" collect
  sandboxes=$(on_node "$prefix/bin/berth" ps --all --quiet)
  # A pod that has no container yet has a shim.
  if [ -n "$sandboxes" ] || grep -qs "^$shim" /proc/[0-9]*/cmdline; then
    echo "berth stays on this node, since it has pods or sandboxes; \`$prefix/bin/berth ps -a\` lists those."
    return
  fi
  reconfigure own_config version
  rm -rf "${node:?}$prefix" "${node:?}$home"
  echo "berth is removed from this node."
}

# It ends at its first failure, and leaves nothing unfinished.
attempt() {
  (
    set -e
    "$1"
  )
  status=$?
  rm -rf "${node:?}$stage" "$config.berth-new"
  return $status
}

# One that has failed stays too, so that it is there to remove what an earlier one has installed.
trap 'trap "" TERM; attempt uninstall; exit' TERM
while true; do
  if [ -e /ready ]; then
    on_node "$shim" collect
  else
    attempt install
    [ -e /ready ] || echo "The installer tries again in a minute." >&2
  fi
  sleep 60 &
  wait $!
done
