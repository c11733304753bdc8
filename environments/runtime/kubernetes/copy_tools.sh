# Follows copy_shell.sh, and adds the programs that copy_volumes.sh runs. cp has all the libraries they need.
for program in cp mkdir mv rm; do
    path=$(command -v "$program")
    # A program with no path is a part of the shell, as in some builds of busybox.
    case $path in /*) cp -f "$path" . ;; *) ln -sf sh "$program" ;; esac
done
cp -f /proc/self/maps maps
while read -r _ _ _ _ _ path; do
    name=${path##*/}
    case $name in *.so | *.so.*) [ -e "$name" ] || cp "$path" . ;; esac
    case $name in *.so.*.*) version=${name#*.so.} && ln -sf "$name" "${name%%.so.*}.so.${version%%.*}" ;; esac
done <maps
chmod a+rx ./*
