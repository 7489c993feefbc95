#!/bin/sh
# berth's stand-in for sudo, in an image that has none. It never asks for a password.
set -eu

user=root group='' reset=--reset-env shell='' is_question=false sets_home=false
while getopts :EHKSikng:p:su:v-: option; do
  case $option:${OPTARG:-} in
    u:*) user=$OPTARG ;;
    -:user=*) user=${OPTARG#*=} ;;
    g:*) group=$OPTARG ;;
    E:* | -:preserve-env) reset='' ;;
    i:* | -:login) shell=login ;;
    s:* | -:shell) shell=plain ;;
    [Kkv]:*) is_question=true ;;
    H:* | -:set-home) sets_home=true ;;
    [Snp]:* | -:non-interactive | -:stdin) ;;
    *)
      echo "sudo: this stand-in does not know the option ${OPTARG:-$option}; install sudo in the image" >&2
      exit 1
      ;;
  esac
done
shift $((OPTIND - 1))

# shellcheck disable=SC2016 # The new shell expands these.
case $shell:$# in
  login:0) set -- bash -c 'cd && exec bash -l' ;;
  login:*) set -- bash -lc 'cd && exec env "$@"' sudo "$@" ;;
  plain:0) set -- bash ;;
  :0)
    if $is_question; then exit 0; fi
    echo 'usage: sudo [-EHis] [-u USER] [-g GROUP] [NAME=VALUE]... COMMAND' >&2
    exit 1
    ;;
esac
if $sets_home; then set -- "HOME=$(getent passwd "$user" | cut -d : -f 6)" "$@"; fi
[ -n "$group" ] || group=$(id -g "$user")
exec /usr/local/bin/sudo-setpriv --reuid "$user" --regid "$group" --init-groups ${reset:+"$reset"} \
  env "SUDO_USER=${USER:-user}" "$@"
