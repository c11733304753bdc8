"""Gives a session in the default image a `sudo` that needs no password, as programs written for E2B expect.

It is a script around a setuid copy of the image's setpriv. The kernel changes the user, so the command stays
its caller's child, on the same streams, and the guest takes no request from inside the pod.
"""

import os
import shutil
from contextlib import suppress

from . import accounts

# Set for a pod whose default user may become root.
VARIABLE = "KIMO_SUDO"
SETPRIV = "/usr/bin/setpriv"
PROGRAM, SETUID_COPY = "/usr/local/bin/sudo", "/usr/local/libexec/kimo-setpriv"
SCRIPT = f"""#!/bin/sh
user=root shell= may_be_empty=
fail() {{ echo "sudo: $1" >&2; exit 1; }}
while [ $# -gt 0 ]; do
    case $1 in
    --preserve-env* | --non-interactive | --set-home | --stdin) shift; continue ;;
    --user=*) user=${{1#*=}}; shift; continue ;;
    --?*) fail "this is Kimo's sudo, which has no option $1" ;;
    esac
    OPTIND=1
    while getopts :u:p:EHnSkKvis option; do
        case $option in
        u) user=$OPTARG ;;
        i) shell="/bin/bash -l" ;;
        s) shell=/bin/bash ;;
        k | K | v) may_be_empty=1 ;;
        :) fail "the option -$OPTARG needs a value" ;;
        \\?) fail "this is Kimo's sudo, which has no option -$OPTARG" ;;
        esac
    done
    shift $((OPTIND - 1))
    break
done
while IFS=: read -r name _ uid gid _ home _; do
    case $user in "$name" | "#$uid") break ;; esac
done </etc/passwd
[ -n "$name" ] || fail "unknown user $user"
[ $# -gt 0 ] || [ -n "$shell" ] || [ -n "$may_be_empty" ] || fail "no command was given"
[ $# -gt 0 ] || [ -n "$shell" ] || exit 0
case $shell in *-l) set -- -c 'cd 2>/dev/null; [ $# = 0 ] && exec bash -l; exec "$@"' bash "$@" ;; esac
[ "$shell" != /bin/bash ] || [ $# = 0 ] || shell=
caller="SUDO_USER=$(id -un) SUDO_UID=$(id -u) SUDO_GID=$(id -g)"
exec {SETUID_COPY} --reuid="$uid" --regid="$gid" --init-groups -- \\
    /usr/bin/env HOME="$home" USER="$name" LOGNAME="$name" $caller $shell "$@"
"""


def install_if_wanted() -> None:
    """Install the two files, if the pod asks for them, and has root and setpriv.

    They come before any /usr/bin/sudo, such as the machine's, which would ask for a password.
    """
    if not (os.environ.get(VARIABLE) and accounts.DECLARED_IDS):
        return
    with suppress(OSError), open(SETPRIV, "rb") as original:
        os.makedirs(os.path.dirname(SETUID_COPY), exist_ok=True)
        with open(SETUID_COPY, "xb") as copy:
            shutil.copyfileobj(original, copy)
        os.chown(SETUID_COPY, 0, accounts.DEFAULT_IDS[1])  # No other user's process can run it.
        os.chmod(SETUID_COPY, 0o4750)
        with open(PROGRAM, "x") as script:
            script.write(SCRIPT)
        os.chmod(PROGRAM, 0o755)
