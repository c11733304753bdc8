"""The steps that read or sign an image in a registry."""

import base64
import hashlib
import os
import shutil

from django.conf import settings
from msgspec.structs import replace

from environments.builds import packages, skopeo, tools
from environments.builds.outcomes import Done, Failed, with_images
from environments.catalog import registries, trust
from environments.catalog.models import Image, Template
from environments.runtime import layouts
from environments.runtime.spec import ImageSource
from kimo.core.storage import objects

SYFT = ("syft", "scan", "oci-dir:image", "--output=cyclonedx-json")
SYFT_SETTINGS = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "SYFT_FILE_METADATA_SELECTION": "none"}
# Signatures stay in the registry, in the form that admission controllers read. No public log hears of them.
SIGNING = ("--yes", "--use-signing-config=false", "--new-bundle-format=false", "--tlog-upload=false")
KEY_SERVICES = ("AWS_", "AZURE_", "GOOGLE_", "VAULT_")


def resolve(template: Template) -> Done:
    images, said = template.image_list, []
    with tools.bench(template) as bench:
        for given in template.definition.given_images:
            if (name := registries.parse(given)) and registries.is_readable(given):
                try:
                    images.append(Image(given, _pin(bench, given, *name)))
                except Failed as failure:
                    raise Failed(f"{failure}, for the image {given}") from None
                said.append(f"{given} is {images[-1].pinned.partition('@')[2]}")
            else:
                said.append(f"{given} is taken as given, since it is not in KIMO_SOURCE_REGISTRIES")
    digest = template.definition.digest([image.pinned for image in images])
    return Done(". ".join(said), {**with_images(images), "digest": digest})


def list_packages(template: Template) -> Done:
    """From the registry, so that it is of the very image that pods will run."""
    images, count = [], 0
    with tools.bench(template) as bench:
        for number, image in enumerate(template.image_list):
            layout = registries.sources(template).get(image.pinned, ImageSource()).layout
            if layout:
                shutil.copytree(layout, bench.folder / "image")
            else:
                skopeo.read(bench, "copy", f"docker://{image.pinned}", "oci:image", given=image.given)
            layouts.check(bench.folder / "image", bench.check_lease)
            sbom = bench.run(*SYFT, f"--source-name={image.pinned}", env=SYFT_SETTINGS)
            objects.put(key := f"sboms/v1/{template.pk}/{number}.cdx.json", sbom)
            images.append(replace(image, sbom=key))
            count += len(packages.listed_in(sbom))
            shutil.rmtree(bench.folder / "image")
    return Done(f"Packages listed: {count}", with_images(images))


def sign(template: Template) -> Done:
    if not (settings.REGISTRY and settings.SIGNING_KEY):
        raise Failed("KIMO_REGISTRY or KIMO_SIGNING_KEY is no longer set")
    images, repository = [], registries.repository_of(template)
    env = {name: value for name, value in os.environ.items() if name.startswith(KEY_SERVICES)}
    env |= {"COSIGN_PASSWORD": settings.SIGNING_PASSWORD, "COSIGN_REPOSITORY": repository}
    with tools.bench(template) as bench:
        skopeo.log_in(bench)
        for image in template.image_list:
            is_plain = any(map(registries.is_plain_http, (image.pinned, repository)))
            options = [f"--key={settings.SIGNING_KEY}", f"--allow-http-registry={is_plain}"]
            options += ["--output-payload=payload", "--output-signature=signature"]
            bench.run("cosign", "sign", *SIGNING, *options, image.pinned, env=env)
            payload = base64.b64encode((bench.folder / "payload").read_bytes()).decode()
            images.append(replace(image, payload=payload, signature=(bench.folder / "signature").read_text()))
            if not trust.verifies(images[-1]):
                raise Failed(
                    "The signature does not verify: KIMO_TRUSTED_KEYS lacks the signing key's public half"
                )
    return Done(f"Signed, and verified. The signature is in {repository}", with_images(images))


def _pin(bench: tools.Bench, given: str, repository: str, tag: str) -> str:
    """To the image for one platform, since each node must run what has been scanned."""
    document = skopeo.read(bench, "inspect", "--raw", f"docker://{repository}{tag}", given=given)
    if chosen := layouts.choose_platform(document, settings.ARCHITECTURE, given):
        document = skopeo.read(bench, "inspect", "--raw", f"docker://{repository}@{chosen}", given=given)
    manifest = layouts.parse(document, layouts.Manifest)
    if sum(layer.size for layer in manifest.layers) > layouts.MAX_BYTES:
        raise Failed(layouts.TOO_LARGE)
    return f"{repository}@sha256:{hashlib.sha256(document).hexdigest()}"
