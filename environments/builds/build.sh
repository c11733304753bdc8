# Runs in a builder's pod, in a folder with `Containerfile`, `context.tar` and maybe `base/`.
# Leaves `image.tar`.
set -eu

if [ "$1" = confined ] && grep -Eq '^ *0 +0 +4294967295' /proc/self/uid_map; then
    echo "This pod has no user namespace of its own, so only staff may build here." >&2
    exit 1
fi
if [ "$#" = 1 ] && unshare --mount true 2>/dev/null; then
    exec unshare --mount sh "$0" "$1" own-mounts
fi

mkdir context tmp
if ! tar --no-same-owner -xf context.tar -C context 2>/dev/null; then
    # A root file system has devices, which a user namespace cannot make. Any other error recurs below.
    tar -tvf context.tar | cut -c1 >kinds
    tar -tf context.tar | paste kinds - | sed -n 's/^[bc]\t//p' >devices
    tar --no-same-owner --anchored --no-wildcards --exclude-from=devices -xf context.tar -C context
fi
rm context.tar
export TMPDIR="$PWD/tmp"
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >policy.json
own_mounts=${2:-}
set --

# RUN uses the package indexes and CA certificates that this pod was given, but the image keeps none of them.
for name in PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST UV_DEFAULT_INDEX NPM_CONFIG_REGISTRY; do
    if printenv "$name" >/dev/null; then set -- "$@" "--env=$name" "--unsetenv=$name"; fi
done
if [ -e /etc/ssl/kimo-ca-bundle.crt ]; then
    set -- "$@" --volume=/etc/ssl/kimo-ca-bundle.crt:/etc/ssl/kimo-ca-bundle.crt:ro
    for name in SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO; do
        set -- "$@" "--env=$name" "--unsetenv=$name"
    done
fi

if [ -n "$own_mounts" ]; then
    set -- "$@" --volume=/dev/apt.conf:/etc/apt/apt.conf.d/99kimo:ro
    # buildah remounts /dev, which a user namespace may do only to a mount of its own.
    mkdir dev && mount -t tmpfs -o mode=755,size=1m,nr_inodes=256 dev dev
    for device in full null random tty urandom zero; do
        : >"dev/$device" && mount --bind "/dev/$device" "dev/$device"
    done
    mkdir dev/pts && mount --bind /dev/pts dev/pts
    mkdir dev/shm && mount --bind /dev/shm dev/shm
    cp -P /dev/fd /dev/stdin /dev/stdout /dev/stderr dev && ln -s pts/ptmx dev/ptmx
    mount --rbind dev /dev
    # apt checks that it has become another user, and there may be no other.
    echo 'APT::Sandbox::User root;' >/dev/apt.conf
    cat /etc/apt/apt.conf.d/99kimo >>/dev/apt.conf 2>/dev/null || true
fi

# Override the builder image's storage.conf, whose options are for another driver.
printf '[storage]\ndriver = "vfs"\n' >storage.conf
export CONTAINERS_STORAGE_CONF="$PWD/storage.conf"
if [ -d base ]; then
    id=$(buildah --root "$PWD/store" --runroot "$PWD/run" --storage-driver vfs pull --quiet \
        --signature-policy policy.json oci:base)
    buildah --root "$PWD/store" --runroot "$PWD/run" --storage-driver vfs tag "$id" localhost/base
    rm -r base
fi
exec buildah --root "$PWD/store" --runroot "$PWD/run" --storage-driver vfs build --isolation chroot \
    --registries-conf registries.conf --signature-policy policy.json "$@" \
    --file Containerfile --tag "oci-archive:$PWD/image.tar" context
