# Gives each folder in the arguments to the pod's user, with the files in it that have the folder's owner.
#   OWNER      uid:gid, or a file that has them
#   TAKES_ALL  Set if the pod has only one user, who then gets the files of all others
#   IS_SHARED  Set if a service may run as another user, who must be able to write there too
#   IS_NEW     Set if the first folder has just been filled
#   MARK       A file that says that root has had the first folder, if that is an environment's workspace
set -eu
case $OWNER in /*) OWNER=$(stat -c %u:%g "$OWNER") ;; esac
user=${OWNER%:*}

give() {
    from=$(stat -c %u "$1")
    if [ -n "$TAKES_ALL" ] || { [ "$from" = 0 ] && [ "$user" != 0 ]; }; then
        find "$1" -mindepth 1 ! -user "$user" -exec chown -h "$OWNER" {} +
    elif [ "$from" != "$user" ]; then
        find "$1" -mindepth 1 -user "$from" -exec chown -h "$OWNER" {} +
    fi
    # The folder changes last, so that a run that is cut off is repeated. It keeps its group, since a kubelet
    # makes every file of a volume group-writable if the volume's root does not have the pod's fsGroup.
    [ "$from" = "$user" ] || chown "$user" "$1"
}

if [ "$user" != 0 ]; then
    [ -z "$MARK" ] || rm -f "$MARK"
    for folder; do give "$folder"; done
elif [ -n "$IS_NEW" ]; then
    find "$1" -mindepth 1 ! -user 0 -exec chown -h "$OWNER" {} +
elif [ -n "$MARK" ] && [ ! -e "$MARK" ]; then
    # Only once: root can write anywhere, and may since have given the workspace to another user.
    give "$1"
    : >"$MARK"
fi
[ -z "$IS_SHARED" ] || chmod a+rwx "$@"
