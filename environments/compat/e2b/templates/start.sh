# Arguments: the working folder, the start script, the ready script, and then the command to idle with.
[ "$HOME" != "$WORKSPACE" ] || export HOME=/home/user
for folder in "" /tmp; do
    for entry in /home/user/.rootfs$folder/* /home/user/.rootfs$folder/.[!.]*; do
        [ ! -e "$entry" ] || [ -e "$folder/${entry##*/}" ] || ln -s "$entry" "$folder/"
    done
done
cd "$1" || echo "The start command runs in $PWD instead."
[ -z "$2" ] || { /bin/bash -l -c "$2" || echo $? >/tmp/.kimo-failed; } &
[ -z "$3" ] || /bin/bash -l -c "$3" || until [ -s /tmp/.kimo-failed ] || /bin/bash -l -c "$3" >/dev/null 2>&1; do
    sleep 0.2
done
if [ -s /tmp/.kimo-failed ]; then
    echo "The start command exited with code $(cat /tmp/.kimo-failed)."
    exit 1
fi
: >/tmp/.kimo-ready
shift 3
exec "$@"
