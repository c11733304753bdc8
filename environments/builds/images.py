"""The build steps that read or sign an image in a registry."""

import base64
import hashlib
import os
import shutil

from django.conf import settings
from msgspec.structs import replace

from environments.builds import packages, skopeo, tools
from environments.builds.outcomes import StepFailed, StepResult, image_columns
from environments.catalog import registries, trust
from environments.catalog.models import PinnedImage, Template
from environments.runtime import layouts
from environments.runtime.spec import ImageSource
from kimo.core.storage import objects

SYFT = ("syft", "scan", "oci-dir:image", "--output=cyclonedx-json")
SYFT_ENV = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "SYFT_FILE_METADATA_SELECTION": "none"}
# Signatures go to the registry, in the format that admission controllers read. No transparency log is used.
SIGNING_OPTIONS = ("--yes", "--use-signing-config=false", "--new-bundle-format=false", "--tlog-upload=false")
KMS_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "VAULT_")


def resolve(template: Template) -> StepResult:
    """Run the `resolve` step: pin each image in an allowed registry to a digest, and update the version's."""
    images, details = template.image_list, []
    with tools.open_runner(template) as runner:
        for given in template.definition.given_images:
            if (name := registries.parse_image_name(given)) and registries.is_allowed_source(given):
                try:
                    image = PinnedImage(given, pin(runner, given, *name))
                    images.append(replace(image, volumes=_read_volumes(runner, image)))
                except StepFailed as error:
                    raise StepFailed(f"{error}, for the image {given}") from None
                details.append(f"{given} is {image.pinned.partition('@')[2]}")
            else:
                details.append(f"{given} is not pinned, since it is not in KIMO_SOURCE_REGISTRIES")
    digest = template.definition.digest([image.pinned for image in images])
    return StepResult(". ".join(details), {**image_columns(images), "digest": digest})


def list_packages(template: Template) -> StepResult:
    """Run the `sbom` step: fetch each pinned image as pods will, and store syft's SBOM of it."""
    images, count = [], 0
    with tools.open_runner(template) as runner:
        for number, image in enumerate(template.image_list):
            layout = registries.image_sources(template).get(image.pinned, ImageSource()).layout
            if layout:
                shutil.copytree(layout, runner.folder / "image")
            else:
                skopeo.read(runner, "copy", f"docker://{image.pinned}", "oci:image", given=image.given)
            layouts.check_image(runner.folder / "image", runner.check_can_continue)
            sbom = runner.run(*SYFT, f"--source-name={image.pinned}", env=SYFT_ENV)
            key = f"sboms/v1/{template.pk}/{number}.cdx.json"
            objects.put(key, sbom)
            images.append(replace(image, sbom=key))
            count += len(packages.parse_sbom(sbom))
            shutil.rmtree(runner.folder / "image")
    return StepResult(f"Packages listed: {count}", image_columns(images))


def sign(template: Template) -> StepResult:
    """Run the `sign` step: sign each image with cosign, and verify that against the trusted keys."""
    if not (settings.REGISTRY and settings.SIGNING_KEY):
        raise StepFailed("KIMO_REGISTRY or KIMO_SIGNING_KEY is no longer set")
    images, repository = [], registries.repository_of(template)
    env = {name: value for name, value in os.environ.items() if name.startswith(KMS_VARIABLE_PREFIXES)}
    env |= {"COSIGN_PASSWORD": settings.SIGNING_PASSWORD, "COSIGN_REPOSITORY": repository}
    with tools.open_runner(template) as runner:
        skopeo.write_logins(runner)
        for image in template.image_list:
            is_plain = any(map(registries.is_plain_http, (image.pinned, repository)))
            options = [f"--key={settings.SIGNING_KEY}", f"--allow-http-registry={is_plain}"]
            options += ["--output-payload=payload", "--output-signature=signature"]
            runner.run("cosign", "sign", *SIGNING_OPTIONS, *options, image.pinned, env=env)
            payload = base64.b64encode((runner.folder / "payload").read_bytes()).decode()
            signature = (runner.folder / "signature").read_text()
            images.append(replace(image, payload=payload, signature=signature))
            if not trust.has_trusted_signature(images[-1]):
                raise StepFailed("The signature does not verify: add the public key to KIMO_TRUSTED_KEYS")
    return StepResult(f"Signed, and verified. The signature is in {repository}", image_columns(images))


def _read_volumes(runner: tools.ToolRunner, image: PinnedImage) -> tuple[str, ...] | None:
    """Return the image's VOLUME folders from its registry, or None on the local runtime, which reads them."""
    if settings.RUNTIME == "local":
        return None
    arguments = ("--config", "--raw", f"docker://{image.pinned}")
    return layouts.parse_volumes(skopeo.read(runner, "inspect", *arguments, given=image.given))


def pin(runner: tools.ToolRunner, given: str, repository: str, tag: str) -> str:
    """Return `repository@digest` for the tag. Raises `StepFailed` if the image is too large.

    The digest is that of one platform's image, never an index, so that every node runs what was scanned.
    """
    document = skopeo.read(runner, "inspect", "--raw", f"docker://{repository}{tag}", given=given)
    if chosen := layouts.choose_platform(document, settings.ARCHITECTURE, given):
        document = skopeo.read(runner, "inspect", "--raw", f"docker://{repository}@{chosen}", given=given)
    manifest = layouts.parse(document, layouts.ImageManifest)
    if sum(layer.size for layer in manifest.layers) > layouts.MAX_BYTES:
        raise StepFailed(layouts.TOO_LARGE)
    return f"{repository}@sha256:{hashlib.sha256(document).hexdigest()}"
