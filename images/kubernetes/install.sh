#!/bin/sh
# Installs berth on the node that it runs on, and removes it again when it is told to end. It needs hostPID.
# The chart sets CONTAINERD_CONFIG, RESTART_CONTAINERD and SETTINGS.
set -eu
node=/proc/1/root
prefix=/opt/berth
shim=$prefix/bin/containerd-shim-berth-v2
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

# $1 is the function that prints the new config, and $2 something that containerd must then find in it.
reconfigure() {
  mkdir -p "$(dirname "$config")"
  [ ! -f "$config" ] || cp -p "$config" "$config.berth-new"
  "$1" >"$config.berth-new"
  if cmp -s "$config.berth-new" "$config" && [ ! -e "$config.berth-old" ]; then
    rm "$config.berth-new"
    return
  fi
  if ! on_node containerd --config "$CONTAINERD_CONFIG.berth-new" config dump | grep -q "$2"; then
    rm "$config.berth-new"
    echo "containerd does not take $CONTAINERD_CONFIG with berth's change, so that stays as it is. Remove from it any" \
      "runtime named berth, and any import that has a section for the CRI." >&2
    return 1
  fi
  # It is there until containerd has restarted, so that an installer which dies in between tries again.
  touch -a "$config"
  [ -e "$config.berth-old" ] || cp -p "$config" "$config.berth-old"
  replace_config "$config.berth-new" || { replace_config "$config.berth-old" || true; return 1; }
  rm "$config.berth-old"
}

# An empty config is no file.
replace_config() {
  mv "$1" "$config" && { [ -s "$config" ] || rm "$config"; } && on_node sh -c "$RESTART_CONTAINERD"
}

uninstall() {
  trap '' TERM
  on_node "$shim" collect
  sandboxes=$(on_node "$prefix/bin/berth" ps --all --quiet)
  # A pod that has no container yet has a shim.
  if [ -n "$sandboxes" ] || grep -qs "^$shim" /proc/[0-9]*/cmdline; then
    echo "berth stays on this node, since it has pods or sandboxes"
    exit
  fi
  reconfigure own_config version
  rm -rf "${node:?}$prefix" "${node:?}$home"
  echo "berth is removed from this node"
  exit
}

copy_files
# A node that cannot boot a guest is left as it was, but for those files.
on_node "$prefix/bin/berth" run builtin true
reconfigure config_with_runtime "$shim"
trap uninstall TERM
touch /ready
echo "berth is installed in $prefix"
while true; do
  sleep 60 &
  wait $!
  on_node "$shim" collect || echo "what is unused stays until the next try" >&2
done
