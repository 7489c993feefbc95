#!/bin/sh
# berth's stand-in for sudo, in an image that has none. It never asks for a password.
set -eu
SETPRIV=/usr/local/bin/sudo-setpriv

refuse() {
  echo "sudo: $1" >&2
  exit 1
}

# As sudo hands words to a shell, which may still expand variables.
escaped() {
  for word in "$@"; do printf '%s ' "$(printf %s "$word" | sed 's/[^[:alnum:]_$-]/\\&/g')"; done
}

[ -x $SETPRIV ] || refuse 'only root and the account "user" may use it'
user='' group='' reset=--reset-env shell='' is_question=false sets_home=false variables=''
while :; do
  OPTIND=1
  while getopts :EHKSikng:p:su:v-: option; do
    case $option:${OPTARG:-} in
      u:*) user=${OPTARG#\#} ;;
      -:user=*) user=${OPTARG#*=} ;;
      g:*) group=${OPTARG#\#} ;;
      E:* | -:preserve-env) reset='' ;;
      i:* | -:login) shell=login ;;
      s:* | -:shell) shell=plain ;;
      H:* | -:set-home) sets_home=true ;;
      [Kkv]:*) is_question=true ;;
      [Snp]:* | -:non-interactive | -:stdin) ;;
      ::*) refuse "the option -$OPTARG needs a value" ;;
      *) refuse "this stand-in does not know the option ${OPTARG:-$option}; install sudo in the image" ;;
    esac
  done
  shift $((OPTIND - 1))
  case ${1:-} in
    [[:alpha:]_]*=*) variables="$variables '$(printf %s "$1" | sed "s/'/'\\\\''/g")'" && shift ;;
    *) break ;;
  esac
done

case $shell:$# in
  login:0) set -- bash -c 'cd && exec bash -l' ;;
  login:*) set -- bash -lc "cd && $(escaped "$@")" ;;
  plain:0) set -- bash ;;
  plain:*) set -- bash -c "$(escaped "$@")" ;;
  :0)
    if $is_question; then exit 0; fi
    refuse 'give a command: sudo [-EHis] [-u USER] [-g GROUP] [NAME=VALUE]... COMMAND'
    ;;
esac
eval "set -- $variables \"\$@\""
if [ -z "$user" ] && [ -n "$group" ]; then user=$(id -u); fi
: "${user:=root}"
[ -n "$group" ] || group=$(id -g "$user")
if $sets_home; then set -- "HOME=$(getent passwd "$user" | cut -d : -f 6)" "$@"; fi
exec $SETPRIV --reuid "$user" --regid "$group" --init-groups ${reset:+"$reset"} env "SUDO_USER=${USER:-user}" "$@"
