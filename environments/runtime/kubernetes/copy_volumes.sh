# Copies an image's VOLUME folders to where they are kept, unless they are there. The arguments are pairs of a
# folder and its copy. A copy appears whole, by a rename. The only programs are those in the current folder.
set -eu
for loader in "$PWD"/ld-*; do [ -e "$loader" ] || loader=; done

run() {
    program=$1
    shift
    $loader "$PWD/$program" "$@"
}

# A pod that cannot be root does without what its user may not read or make. Any other error fails the copy.
is_only_refused() {
    printf '%s\n' "$1" | while IFS= read -r line; do
        case $line in *"Permission denied" | *"Operation not permitted") ;; *) exit 1 ;; esac
    done
}

while [ $# -gt 0 ]; do
    if [ ! -d "$2" ]; then
        run rm -rf "$2.part" || true
        run mkdir -p "$2.part"
        if [ -d "$1" ] && ! errors=$(run cp -af "$1/." "$2.part" 2>&1); then
            printf '%s\n' "$errors" >&2
            is_only_refused "$errors"
        fi
        run mv "$2.part" "$2"
    fi
    shift 2
done
