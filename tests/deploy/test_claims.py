"""The workspace claim either binds during the install, or the install says why it cannot."""

import pytest

from kimo.core.db.ids import random_label
from tests.cluster.cluster import helm
from tests.support.claims import storage_class
from tests.support.release import remove_release


@pytest.fixture
def namespace(stand_in):
    yield (name := f"kimo-test-{random_label(6)}")
    remove_release(stand_in, name)


def install(cluster, namespace, *options, **workspaces):
    values = {"accessOnly": True, "workloads": {"workspaces": workspaces}}
    helm("install", values, f"-n{namespace}", "--create-namespace", *options, kubeconfig=cluster.kubeconfig)


def test_a_claim_that_could_never_bind_is_refused(stand_in, namespace):
    with pytest.raises(RuntimeError, match="never bind, because the cluster has no default storage class"):
        install(stand_in, namespace)
    with (
        storage_class(stand_in, provisioner="rancher.io/local-path") as name,
        pytest.raises(RuntimeError, match=f"{name} does not offer ReadWriteMany.*accessMode: ReadWriteOnce"),
    ):
        install(stand_in, namespace, storageClass=name)


def test_helm_can_wait_for_a_claim_that_waits_for_its_first_pod(stand_in, namespace, tmp_path):
    with storage_class(stand_in, tmp_path, binding="WaitForFirstConsumer") as name:
        install(stand_in, namespace, "--wait", "--timeout=90s", storageClass=name, accessMode="ReadWriteOnce")
        phases = stand_in.kubectl("get", "pvc", f"-n{namespace}-workloads", "-ojsonpath={..phase}")
        assert phases == "Bound"
