"""Storage classes and volumes for the test cluster, which has no class of its own."""

import json
from contextlib import contextmanager

from kimo.core.db.ids import random_label


@contextmanager
def storage_class(cluster, *folders, mode="ReadWriteOnce", provisioner="kimo.dev/none", binding="Immediate"):
    """Create a class with a volume on each of the folders, yield its name, and delete them all."""
    name = f"class-{random_label(6)}"
    objects = [
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": name},
            "provisioner": provisioner,
            "volumeBindingMode": binding,
        }
    ]
    for number, folder in enumerate(folders):
        folder.mkdir(parents=True, exist_ok=True)
        spec = {"storageClassName": name, "accessModes": [mode], "hostPath": {"path": str(folder)}}
        objects.append(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": f"{name}-{number}"},
                "spec": spec | {"capacity": {"storage": "50Gi"}},
            }
        )
    manifests = "\n".join(map(json.dumps, objects))
    cluster.kubectl("create", "-f-", stdin=manifests)
    try:
        yield name
    finally:
        cluster.kubectl("delete", "-f-", "--wait=false", stdin=manifests)
