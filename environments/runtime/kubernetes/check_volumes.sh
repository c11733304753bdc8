# Reports the image's VOLUME folders that the pod does not know of, and then stops the pod from starting.
#   KNOWN_FOLDERS  The known ones, each between spaces, and escaped as in mountinfo
#   UNKNOWN_CODE   The exit code with which to report others. Without it, nothing is checked
# containerd and Docker mount each VOLUME from a folder with a random name. Under gVisor and Kata, whose
# kernels do not see that folder, it is any writable folder from the node that the pod has not asked for.
is_image_volume() {
    case $2/ in /kimo/* | /dev/* | /proc/* | /sys/* | //) return 1 ;; esac
    case $1 in */containers/*/volumes/* | */volumes/*/_data) return 0 ;; esac
    case $3 in rw*" - 9p "* | rw*" - virtiofs "*) [ -d "$2" ] ;; *) return 1 ;; esac
}

if [ -n "${UNKNOWN_CODE-}" ]; then
    unknown=
    while read -r _ _ _ source folder rest; do
        case $KNOWN_FOLDERS in *" $folder "*) continue ;; esac
        if is_image_volume "$source" "$folder" "$rest"; then unknown="$unknown $folder"; fi
    done </proc/self/mountinfo
    if [ -n "$unknown" ]; then
        printf %s "$unknown" >/dev/termination-log
        exit "$UNKNOWN_CODE"
    fi
fi
