# The functions that a build's scripts call. They run in an image's build, mostly as root, or else in the
# `setup` step: as the sandbox's user, with the workspace at /home/user.
set -eu

build=${0%/*}
home=/home/user
kept=$home/.rootfs

fail() {
    echo "$*" >&2
    exit 1
}

is_setup() { [ -e "$build/setup.sh" ]; }
has() { command -v "$1" >/dev/null; }
warn_not_kept() { echo "Warning: $1 is a system folder, so a snapshot or a long pause does not keep it."; }
exists() { [ -e "$1" ] || [ -L "$1" ]; }

# `look_up FILE user NAME` prints a user's home, and `look_up FILE id NUMBER` a name. Both fail if there is none.
look_up() {
    while IFS=: read -r name _ id _ _ folder _; do
        case $2 in
            user) [ "$name" != "$3" ] && [ "$id" != "$3" ] || { echo "$folder" && return; } ;;
            id) [ "$id" != "$3" ] || { echo "$name" && return; } ;;
        esac
    done <"$1"
    return 1
}

# give ACCOUNT CHOWN_ARGUMENTS...
give() {
    owner=$1
    shift
    case $owner in *:*) ;; *) owner=$owner:$(id -g "$owner" 2>/dev/null || echo "$owner") ;; esac
    is_setup || chown -h "$owner" "$@"
}

# make_folder ACCOUNT PATH. The folders that this creates belong to the account.
make_folder() (
    [ ! -d "$2" ] || exit 0
    parent=${2%/*}
    make_folder "$1" "${parent:-/}"
    [ -d "$2" ] || { mkdir "$2" && give "$1" "$2"; }
)

# add_user ACCOUNT HOME. An account that exists is left as it is.
add_user() {
    ! is_setup || return 0
    new=${1%%:*}
    case $new in *[!0-9]*) ;; *) return 0 ;; esac
    if ! look_up /etc/passwd user "$new" >/dev/null; then
        number=1000
        while look_up /etc/passwd id $number >/dev/null || look_up /etc/group id $number >/dev/null; do
            number=$((number + 1))
        done
        group=$number
        if grep -q "^$new:" /etc/group; then
            group=$(grep "^$new:" /etc/group | head -n 1 | cut -d: -f3)
        else
            echo "$new:x:$number:" >>/etc/group
        fi
        echo "$new:x:$number:$group::$2:/bin/bash" >>/etc/passwd
        [ ! -e /etc/shadow ] || echo "$new:*:::::::" >>/etc/shadow
    fi
    if [ ! -d "$2" ]; then
        mkdir -p "$2"
        [ ! -d /etc/skel ] || cp -R /etc/skel/. "$2"
        give "$1" -R "$2"
    fi
}

# Install the missing ones of the programs that the SDK's own commands use.
install_tools() {
    missing=
    for pair in bash:bash sudo:sudo curl:curl git:git pgrep:procps; do
        has "${pair%:*}" || missing="$missing ${pair#*:}"
    done
    [ -n "$missing" ] || return 0
    echo "Installing$missing"
    if has apt-get; then
        export DEBIAN_FRONTEND=noninteractive
        apt-get -qq update && apt-get -qq install --no-install-recommends ca-certificates $missing >/dev/null
    elif has apk; then
        apk add --quiet --no-cache $missing
    elif has dnf; then
        dnf --quiet --assumeyes install $missing
    elif has pacman; then
        pacman --sync --refresh --noconfirm $missing
    else
        false
    fi || echo "These cannot be installed, so the build goes on without them:$missing"
}

# merge SOURCE TARGET. Moves a folder's entries into another, whose own folders keep their owner and mode.
merge() (
    for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        exists "$entry" || continue
        place "$entry" "$2/${entry##*/}"
    done
)

# place SOURCE TARGET
place() {
    if [ ! -L "$1" ] && [ -d "$1" ] && [ -d "$2" ]; then
        merge "$1" "$2"
    else
        rm -f "$2"
        mv "$1" "$2"
    fi
}

# prepare ACCOUNT
prepare() {
    mkdir -m 1777 "$build/cache"
    if is_setup; then
        for entry in "$kept"/* "$kept"/.[!.]* "$kept"/tmp/* "$kept"/tmp/.[!.]*; do
            ! exists "$entry" || exists "${entry#"$kept"}" || ln -s "$entry" "${entry#"$kept"}"
        done
        printf '%s\n' /* /.[!.]* /tmp/* /tmp/.[!.]* >"$build/first-entries"
        return
    fi
    [ -d /tmp ] || mkdir -m 1777 /tmp
    mkdir -p /root /etc/profile.d /etc/sudoers.d
    touch /etc/passwd /etc/group
    look_up /etc/passwd id 0 >/dev/null || echo root:x:0:0::/root:/bin/sh >>/etc/passwd
    look_up /etc/group id 0 >/dev/null || echo root:x:0: >>/etc/group
    install_tools
    [ -x /bin/bash ] || fail "The image has no /bin/bash, which the SDK runs each command with."
    add_user user $home
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
    # The SDK's commands run in a login shell, whose /etc/profile may replace the image's PATH.
    printf "export PATH='%s':\"\$PATH\"\n" "$(echo "$PATH" | tr -d "'")" >/etc/profile.d/00-image-path.sh
    # In a sandbox the two are one folder.
    if [ -d /workspace ] && [ ! -L /workspace ]; then merge /workspace $home; fi
    rm -rf /workspace
    ln -s $home /workspace
}

# run ACCOUNT FOLDER SCRIPT
run() {
    USER=${1%%:*}
    if is_setup || [ "$USER" = user ]; then
        HOME=$home
    else
        HOME=$(look_up /etc/passwd user "$USER") || HOME=$home
    fi
    # Caches would be restored into every sandbox.
    export USER HOME PIP_NO_CACHE_DIR=1 NPM_CONFIG_CACHE="$build/cache/$USER"
    cd "$2"
    exec /bin/bash -l -c "$3"
}

# copy ACCOUNT FOLDER ARCHIVE SOURCE GLOB_FOLDER MODE TARGET
copy() {
    case $7 in /*) target=$7 ;; *) target=$2/$7 ;; esac
    mkdir "$build/files"
    # Not every tar detects compression.
    case $(head -c 2 "$build/$3.tar") in "$(printf '\037\213')") gzip=z ;; *) gzip= ;; esac
    tar "-xop${gzip}f" "$build/$3.tar" -C "$build/files"
    source=$build/files/$4
    exists "$source" || [ -z "$5" ] || source=$build/files/$5
    exists "$source" || fail "The uploaded files do not include $4."
    if [ -n "$6" ] && [ ! -L "$source" ]; then chmod -R "$6" "$source"; fi
    give "$1" -R "$source"
    if [ -d "$source" ] && [ ! -L "$source" ]; then
        make_folder "$1" "$target"
        merge "$source" "$target"
    else
        case $target in */ | */.) make_folder "$1" "$target" ;; *) make_folder "$1" "${target%/*}/" ;; esac
        [ ! -d "$target" ] || target=$target/${source##*/}
        place "$source" "$target"
    fi
    rm -rf "$build/files"
}

# keep PATH. Moves the project that a folder is part of to below /home/user, and leaves a link.
keep() {
    [ -d "$1" ] || return 0
    rest=$(cd "$1" && pwd -P) top=
    case $rest/ in
        $home/*) return ;;
        /bin/* | /dev/* | /etc/* | /kimo/* | /lib/* | /proc/* | /run/* | /sbin/* | /sys/* | /usr/bin/*) rest= ;;
        /usr/lib/* | /usr/sbin/* | /usr/local/bin/* | /usr/local/lib/*) rest= ;;
    esac
    while :; do
        case $top in "" | /home | /mnt | /opt | /tmp | /usr | /usr/local | /usr/share | /var | /var/lib) ;; *) break ;; esac
        if [ -z "${rest#/}" ]; then
            warn_not_kept "$1"
            return
        fi
        rest=${rest#/}
        top=$top/${rest%%/*}
        rest=${rest#"${rest%%/*}"}
    done
    mkdir -p "$kept${top%/*}"
    place "$top" "$kept$top"
    rm -rf "$top"
    ln -s "$kept$top" "$top"
}

# finish ACCOUNT HOME FOLDER
finish() {
    cd /
    if is_setup; then
        # What the steps have added to / and /tmp goes into the workspace. start.sh links to it.
        case $(cd "$3" && pwd -P) in
            $home | $home/* | /workspace | /workspace/*) ;;
            *) [ "$3" != / ] && ! grep -Fqx -e "$3" "$build/first-entries" || warn_not_kept "$3" ;;
        esac
        for entry in /* /.[!.]* /tmp/* /tmp/.[!.]*; do
            if exists "$entry" && ! grep -Fqx -e "$entry" "$build/first-entries"; then
                mkdir -p "$kept${entry%/*}"
                place "$entry" "$kept$entry"
            fi
        done
        return
    fi
    keep "$2"
    keep "$3"
    give "$1" -R $home
    rm -rf /workspace "$build"
}
