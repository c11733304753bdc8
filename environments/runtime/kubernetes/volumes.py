from collections.abc import Collection

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.client import KubernetesClient, classify_errors, ignore_status
from environments.runtime.kubernetes.manifests import ClusterConfig
from environments.runtime.kubernetes.status import read_ref


class KubernetesVolumes:
    def __init__(self, client: KubernetesClient, config: ClusterConfig) -> None:
        self.client, self.config = client, config
        self.claims = f"/api/v1/namespaces/{config.namespace}/persistentvolumeclaims"

    def create(self, volume_id: str, size_gib: int) -> None:
        """Create the volume's PersistentVolumeClaim, unless it exists."""
        with classify_errors(), ignore_status(409):
            self.client.call("POST", self.claims, manifests.claim(volume_id, size_gib, self.config))

    def delete(self, volume_id: str) -> None:
        with ignore_status(404):
            self.client.call("DELETE", f"{self.claims}/{manifests.claim_name(volume_id)}")

    def list(self, volume_id: str = "") -> Collection[str]:
        """Return the ids of this installation's volumes that have a claim, or only that id."""
        selector = f"{manifests.INSTALLATION}={self.config.installation}"
        selector += f",{manifests.OWNER}={volume_id}" if volume_id else ""
        with classify_errors():
            listing = self.client.list_objects(self.claims, labelSelector=selector)
        return {read_ref(item).owner.id for item in listing["items"]}
