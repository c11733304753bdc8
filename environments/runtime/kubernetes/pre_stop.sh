# kimo-pre-stop. A kubelet sends SIGTERM only to a container's first process, and kills the rest when that
# exits. A shell would exit at once, so this keeps each shell stopped until its children have exited.
# $1 is the number of checks after which the shells go on in any case.
checks=$1 pairs= shells=
exec 2>/dev/null
read -r own </proc/self/cgroup
runs() { read -r stat <"/proc/$1/stat" && case ${stat##*) } in Z*) false ;; esac; }
for folder in /proc/[0-9]*; do
    set -f
    read -r stat <"$folder/stat" && read -r group <"$folder/cgroup" && [ "$group" = "$own" ] || continue
    set -- ${stat##*) }
    parent=$2
    [ "$5" = 0 ] && words=$(tr '\0' ' ' <"/proc/$parent/cmdline") || continue
    case $words in *kimo-pre-stop*) continue ;; esac
    set -- $words
    case ${1##*/} in sh | ash | bash | dash | zsh) ;; *) continue ;; esac
    # A shell of another container or another user would never stop, and waiting for it would use up the checks.
    read -r group <"/proc/$parent/cgroup" && [ "$group" = "$own" ] && kill -0 "$parent" || continue
    pairs="$pairs $parent:${folder##*/}"
    case " $shells " in *" $parent "*) ;; *) shells="$shells $parent" ;; esac
done
[ -n "$shells" ] || exit 0
kill -STOP $shells
# A shell that has yet to stop would take SIGTERM first.
for shell in $shells; do
    while [ "$checks" -gt 0 ] && runs "$shell" && case ${stat##*) } in [Tt]*) false ;; esac; do
        checks=$((checks - 1))
        sleep 0.02 || sleep 1
    done
done
for pair in $pairs; do
    case " $shells " in *" ${pair#*:} "*) ;; *) kill -TERM "${pair#*:}" ;; esac
done
kill -TERM $shells
while [ -n "$shells" ]; do
    left=
    for shell in $shells; do
        runs "$shell" && left="$left $shell" || continue
        for pair in $pairs; do
            [ "$checks" -gt 0 ] && [ "${pair%:*}" = "$shell" ] && runs "${pair#*:}" && continue 2
        done
        kill -CONT "$shell"
    done
    shells=$left checks=$((checks - 1))
    [ -z "$shells" ] || sleep 0.1 || sleep 1
done
