from collections.abc import Collection

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.client import KubernetesClient, classify_errors, ignore_status
from environments.runtime.kubernetes.manifests import ClusterConfig
from environments.runtime.kubernetes.status import read_ref
from environments.runtime.spec import Owner

# The kinds of owner in a claim's labels.
VOLUME, WORKSPACE = "volume", "workspace"


class KubernetesVolumes:
    def __init__(self, client: KubernetesClient, config: ClusterConfig) -> None:
        self.client, self.config = client, config
        self.claims = f"/api/v1/namespaces/{config.namespace}/persistentvolumeclaims"

    def create(self, volume_id: str, size_gib: int) -> None:
        """Create the volume's PersistentVolumeClaim, unless it exists."""
        self._create(Owner(VOLUME, volume_id, ""), f"{size_gib}Gi")

    def delete(self, volume_id: str) -> None:
        with ignore_status(404):
            self.client.call("DELETE", f"{self.claims}/{manifests.claim_name(volume_id)}")

    def list(self, volume_id: str = "") -> Collection[str]:
        """Return the ids of this installation's volumes that have a claim, or only that id."""
        return self._list(VOLUME, volume_id)

    def create_workspace(self, workspace_id: str, size_mib: int) -> None:
        """Create the PersistentVolumeClaim of a session's workspace, unless it exists."""
        self._create(Owner(WORKSPACE, workspace_id, ""), f"{size_mib}Mi")

    def delete_workspace(self, workspace_id: str) -> None:
        if not self.config.workspace_claim:
            self.delete(workspace_id)

    def list_workspaces(self) -> Collection[str]:
        return () if self.config.workspace_claim else self._list(WORKSPACE)

    def _create(self, owner: Owner, size: str) -> None:
        with classify_errors(), ignore_status(409):
            self.client.call("POST", self.claims, manifests.claim(owner, size, self.config))

    def _list(self, kind: str, owner_id: str = "") -> Collection[str]:
        selector = f"{manifests.INSTALLATION}={self.config.installation},{manifests.KIND}={kind}"
        selector += f",{manifests.OWNER}={owner_id}" if owner_id else ""
        with classify_errors():
            listing = self.client.list_objects(self.claims, labelSelector=selector)
        return {read_ref(item).owner.id for item in listing["items"]}
