# Copies this shell and its libraries into the current folder, so that it can run in an image that has none.
# It also writes the executable `run`, which runs the script $1 in that copy.
set -eu
cp "/proc/$$/exe" sh
interpreter=$PWD/sh
while read -r _ _ _ _ _ path; do
    name=${path##*/}
    case $name in *.so | *.so.*) [ -e "$name" ] || cp "$path" . ;; esac
    case $name in *.so.*.*) ln -sf "$name" "${name%.*}" ;; esac
    case $name in ld-*) interpreter="$PWD/$name $PWD/sh" ;; esac
done <"/proc/$$/maps"
printf '#!%s\n%s' "$interpreter" "$1" >run
chmod a+rx ./*
