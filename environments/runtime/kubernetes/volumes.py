from collections.abc import Collection

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.client import Client, accepting, naming_refusals
from environments.runtime.kubernetes.manifests import Site
from environments.runtime.kubernetes.status import read_ref


class KubernetesVolumes:
    def __init__(self, client: Client, site: Site) -> None:
        self.client, self.site = client, site
        self.claims = f"/api/v1/namespaces/{site.namespace}/persistentvolumeclaims"

    def create(self, volume_id: str, size_gib: int) -> None:
        with naming_refusals(), accepting(409):
            self.client.call("POST", self.claims, manifests.claim(volume_id, size_gib, self.site))

    def delete(self, volume_id: str) -> None:
        with accepting(404):
            self.client.call("DELETE", f"{self.claims}/{manifests.claim_name(volume_id)}")

    def list(self, volume_id: str = "") -> Collection[str]:
        selector = f"{manifests.INSTALLATION}={self.site.installation}"
        selector += f",{manifests.OWNER}={volume_id}" if volume_id else ""
        with naming_refusals():
            listing = self.client.items(self.claims, labelSelector=selector)
        return {read_ref(item).owner.id for item in listing["items"]}
