#!/bin/sh
# Gives a guest the account `user`, with sudo and no password. It runs as root, and may run again.
# $SUDO has the text of sudo.sh.
set -eu
umask 022
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

# Whether an account file has this name or number. It leaves that line's number in $number.
lists() {
  [ -f "$1" ] || return 1
  while IFS=: read -r name _ number _ || [ -n "$name" ]; do
    if [ "$name" = "$2" ] || [ "$number" = "$2" ]; then return 0; fi
  done <"$1"
  return 1
}

append() {
  unfinished=
  if [ -f "$1" ]; then while IFS= read -r unfinished; do :; done <"$1"; fi
  [ -z "$unfinished" ] || echo >>"$1"
  echo "$2" >>"$1"
}

add_user() {
  uid=1000
  while lists /etc/passwd "$uid" || lists /etc/group "$uid"; do uid=$((uid + 1)); done
  lists /etc/group user || append /etc/group "user:x:$uid:"
  lists /etc/group user
  gid=$number
  mkdir -p /home
  if [ ! -e /home/user ] && [ -d /etc/skel ]; then cp -R /etc/skel /home/user; else mkdir -p /home/user; fi
  chown -R "$uid:$gid" /home/user
  if [ -f /etc/shadow ] && ! lists /etc/shadow user; then append /etc/shadow 'user:*:20000:0:99999:7:::'; fi
  append /etc/passwd "user:x:$uid:$gid::/home/user:/bin/bash"
}

# For an image that has no sudo. util-linux's setpriv does the work, in a copy that only `user` and root may run.
add_stand_in() {
  mkdir -p /usr/local/bin
  install -o 0 -g "$(id -g user)" -m 4750 /usr/bin/setpriv /usr/local/bin/sudo-setpriv
  printf %s "$SUDO" >/usr/local/bin/sudo
  chmod 755 /usr/local/bin/sudo
}

lists /etc/passwd user || add_user
if [ -d /etc/sudoers.d ]; then
  (umask 337 && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/e2b-user)
fi
# A link there is busybox's, which cannot change the user.
if ! command -v sudo >/dev/null && [ -f /usr/bin/setpriv ] && [ ! -L /usr/bin/setpriv ]; then
  add_stand_in
fi
echo ready
