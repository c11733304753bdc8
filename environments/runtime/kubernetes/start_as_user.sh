# Begins a session's main container, which starts as root only so that an exec in it is root's too.
# $1 is a copy of /etc/passwd in which the default user has an account, if that file exists. The command follows $2,
# and runs as that user, unless $2 says that it is Kimo's idle one. The user may have written to the workspace,
# so no program is looked for on the image's PATH while this is root.
set -f
copy=$1 is_idle=$2 uid=${KIMO_DEFAULT_USER%%:*} groups=${KIMO_DEFAULT_USER#*:}
gid=${groups%%:*} shared=${groups#*:} accounts= names=: name=
shift 2
unset KIMO_DEFAULT_USER

# Unlike a mount, an edit leaves the file writable, so that root can add users.
for file in "$copy" /etc/passwd; do
    [ -r "$file" ] || continue
    while IFS= read -r line || [ -n "$line" ]; do
        rest=${line#*:*:}
        case $names in *":${line%%:*}:"*) continue ;; esac
        if [ "${rest%%:*}" = "$uid" ]; then
            [ -z "$name" ] || continue
            name=${line%%:*}
        fi
        names=$names${line%%:*}: accounts="$accounts$line
"
    done <"$file"
done
[ ! -r "$copy" ] || printf %s "$accounts" >/etc/passwd

if [ -n "$is_idle" ]; then
    PATH=/usr/sbin:/usr/bin:/sbin:/bin
    exec "$@"
fi

groups=$gid,$shared
[ ! -r /etc/group ] || while IFS=: read -r _ _ number members; do
    case ,$members, in *",${name:-:},"*) groups=$groups,$number ;; esac
done </etc/group
for folder in /usr/bin /usr/sbin /bin /sbin; do
    for program in "setpriv --reuid=$uid --regid=$gid --groups=$groups --" \
        "chroot --userspec=$uid:$gid --groups=$groups --skip-chdir /"; do
        if [ -x "$folder/${program%% *}" ] && $folder/$program /bin/sh -c : 2>/dev/null; then
            exec $folder/$program "$@"
        fi
    done
done
# Busybox has only su, which takes the ids from the files.
if [ -x /bin/su ]; then
    [ -n "$name" ] || printf '%s:x:%s:%s::%s:/bin/sh\n' "${name:=user$uid}" "$uid" "$gid" "$HOME" >>/etc/passwd
    [ "$shared" = "$gid" ] || printf 'kimo:x:%s:%s\n' "$shared" "$name" >>/etc/group
    exec /bin/su -m -s /bin/sh -c 'exec "$@"' -- "$name" sh "$@"
fi
echo "The command cannot be started as user $uid, because the image has none of setpriv, chroot and su" >&2
exit 126
