#!/bin/sh
# Installs berth on the node that it runs on, and removes it again when it is told to end. It needs hostPID.
# The chart sets CONTAINERD_CONFIG, RESTART_CONTAINERD and SETTINGS.
set -eu
node=/proc/1/root
prefix=/opt/berth
home=/var/lib/berth
config=$node$CONTAINERD_CONFIG
first='# berth: from here on, its chart writes and removes these lines'
last='# berth: up to here'

on_node() {
  nsenter -t 1 -m -u -i -n -- env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root "$@"
}

# Each file arrives by a rename, since pods may be running the one before it.
copy_files() {
  (cd /berth && find . ! -type d) | while read -r file; do
    mkdir -p "$(dirname "$node$prefix/$file")"
    cp -a "/berth/$file" "$node$prefix/$file.new"
    mv "$node$prefix/$file.new" "$node$prefix/$file"
  done
  printf 'home = "%s"\n%s\n' "$home" "$SETTINGS" >"$node$prefix/lib/berth/config.new"
  mv "$node$prefix/lib/berth/config.new" "$node$prefix/lib/berth/config.toml"
}

own_config() {
  [ ! -f "$config" ] || sed "/^$first\$/,/^$last\$/d" "$config"
}

config_with_runtime() {
  own_config | awk 1
  echo "$first"
  case $(own_config | sed -n 's/^[[:space:]]*version *= *\([0-9]*\).*/\1/p' | head -n 1) in
    2) plugin=io.containerd.grpc.v1.cri ;;
    3 | 4) plugin=io.containerd.cri.v1.runtime ;;
    *)
      if own_config | grep -q '^[[:space:]]*[^#[:space:]]'; then
        echo "$CONTAINERD_CONFIG has no \`version = 2\` or later; migrate it with \`containerd config dump\`" >&2
        return 1
      fi
      plugin=io.containerd.grpc.v1.cri
      echo 'version = 2'
      ;;
  esac
  # containerd has its default runtime only for as long as the file names none.
  if ! own_config | grep -q '^[^#]*\.containerd\.runtimes'; then
    printf '[plugins."%s".containerd.runtimes.runc]\n  runtime_type = "io.containerd.runc.v2"\n' "$plugin"
  fi
  # containerd 1.6 does not always heed runtime_path, and every version takes a path as the type.
  cat <<END
[plugins."$plugin".containerd.runtimes.berth]
  runtime_type = "$prefix/bin/containerd-shim-berth-v2"
  privileged_without_host_devices = true
$last
END
}

# Takes the new config from this function's output. An empty one is no file.
reconfigure() {
  mkdir -p "$(dirname "$config")"
  [ ! -f "$config" ] || cp -p "$config" "$config.berth"
  "$1" >"$config.berth"
  if cmp -s "$config.berth" "$config" && [ ! -e "$config.berth-restart" ]; then
    rm "$config.berth"
    return
  fi
  # So that a restart which fails is tried again.
  touch "$config.berth-restart"
  mv "$config.berth" "$config"
  [ -s "$config" ] || rm "$config"
  on_node sh -c "$RESTART_CONTAINERD"
  rm "$config.berth-restart"
}

uninstall() {
  trap '' TERM
  sandboxes=$(on_node "$prefix/bin/berth" ps --all --quiet)
  if [ -n "$sandboxes" ]; then
    echo "berth stays on this node, since it has sandboxes"
    exit
  fi
  rm -rf "${node:?}$prefix" "${node:?}$home"
  reconfigure own_config
  echo "berth is removed from this node"
  exit
}

copy_files
# A node that cannot boot a guest is left as it was, but for those files.
on_node "$prefix/bin/berth" run builtin true
reconfigure config_with_runtime
trap uninstall TERM
touch /ready
echo "berth is installed in $prefix"
while true; do
  sleep 60 &
  wait $!
  on_node "$prefix/bin/containerd-shim-berth-v2" collect || echo "unused images stay until the next try" >&2
done
