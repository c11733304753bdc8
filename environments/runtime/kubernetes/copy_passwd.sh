# Copies the image's /etc/passwd to $1. With a user id in $2, it adds an account for that, with the home $3.
# The copy's owner tells which user the image runs as. Only the shell's built-in commands can be used here.
name=user is_missing=$2
{
    if [ -r /etc/passwd ]; then
        while IFS= read -r line || [ -n "$line" ]; do
            printf '%s\n' "$line"
            rest=${line#*:*:}
            [ "${rest%%:*}" != "$2" ] || is_missing=
            [ "${line%%:*}" != user ] || name=user$2
        done </etc/passwd
    fi
    [ -z "$is_missing" ] || printf '%s:x:%s:%s::%s:/bin/sh\n' "$name" "$2" "$2" "$3"
} >"$1"
