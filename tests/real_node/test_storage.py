"""`subPath` and `fsGroup`, on volumes whose root belongs to root and is closed to others."""

from tests.real_node.pods import pod_of

MOUNT_ROOTS = (
    "awk '$5 ~ /^\\/(workspace|kimo\\/guest)$/ {print $5, $4, substr($6, 1, 2)}' /proc/self/mountinfo | sort"
)


def test_sessions_share_a_claim_and_each_has_only_its_own_folder_of_it(stack):
    first = stack.session()
    first.output("echo private >secret-file; ln -s / root")
    second = stack.session()
    claims = [
        {
            each.get("persistentVolumeClaim", {}).get("claimName")
            for each in pod_of(stack, session)["spec"]["volumes"]
        }
        for session in (first, second)
    ]
    assert "kimo-workspaces" in claims[0] & claims[1]

    guest, workspace = map(str.split, second.output(MOUNT_ROOTS).splitlines())
    assert (guest[1].endswith("/guest"), guest[2]) == (True, "ro")
    assert (workspace[1].endswith(f"/sessions/v1/{second.id}"), workspace[2]) == (True, "rw")
    assert second.output("find /workspace/.. /kimo -xdev -name secret-file 2>/dev/null; ls -A") == ""


def test_a_new_volume_is_writable_through_its_group_and_private_files_stay_private(stack):
    volume = stack.api.volume().becomes("available")
    first = stack.session(volume_id=volume.id)
    assert first.output("stat -c '%g %a' $VOLUME") == "1000 2775\n"
    first.output("umask 077; echo key >$VOLUME/key; echo key >key")
    stack.session()  # Each pod that mounts the shared claim has the kubelet check that claim's group again.
    assert first.output("stat -c %a key") == "600\n"
    first.delete(), first.becomes("stopped")
    second = stack.session(volume_id=volume.becomes("available").id)
    assert second.output("stat -c %a $VOLUME/key") == "600\n"
