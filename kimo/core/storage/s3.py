"""The S3 backend of object storage. It is imported only by an installation that uses it."""

import os
import shutil
from contextlib import closing
from tempfile import SpooledTemporaryFile
from typing import Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from django.core.files import File
from storages.backends.s3 import S3Storage
from storages.utils import safe_join
from urllib3.exceptions import HTTPError


class BucketStorage(S3Storage):
    errors = (Boto3Error, BotoCoreError, ClientError, HTTPError)

    def get_default_settings(self) -> dict[str, Any]:
        client_config = Config(
            connect_timeout=3,
            read_timeout=20,
            retries={"mode": "standard", "max_attempts": 2},
            # Many S3-compatible servers reject the checksums that Amazon's client sends by default.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return super().get_default_settings() | {
            "client_config": client_config,
            "transfer_config": TransferConfig(use_threads=False),
            "max_memory_size": 8 * 2**20,
            "region_name": os.environ.get("AWS_REGION") or None,  # boto3 reads only AWS_DEFAULT_REGION.
        }

    def _open(self, name: str, mode: str = "rb") -> File:
        """Download the object to a temporary file with one GET. Raises FileNotFoundError if it is missing.

        The library would send HEAD first, whose 404 does not tell a missing object from a missing bucket.
        """
        try:
            response = self.bucket.Object(safe_join(self.location, name)).get()
        except ClientError as error:
            if error.response.get("Error", {}).get("Code") == "NoSuchKey":
                raise FileNotFoundError(name) from None
            raise
        copy = SpooledTemporaryFile(self.max_memory_size)  # noqa: SIM115
        with closing(response["Body"]) as body:
            shutil.copyfileobj(body, copy)
        copy.seek(0)
        return File(copy, name)
