"""Imported only by an installation whose object storage is S3."""

from typing import Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
from storages.backends.s3 import S3Storage


class Bucket(S3Storage):
    errors = (Boto3Error, BotoCoreError, ClientError, RetriesExceededError, S3DownloadFailedError)

    def get_default_settings(self) -> dict[str, Any]:
        patience = {
            "connect_timeout": 3,
            "read_timeout": 20,
            "retries": {"mode": "standard", "max_attempts": 2},
        }
        # Many servers that speak S3 refuse the checksums that Amazon's client sends unasked.
        checksums = dict.fromkeys(
            ["request_checksum_calculation", "response_checksum_validation"], "when_required"
        )
        return super().get_default_settings() | {
            "client_config": Config(**patience, **checksums),
            "transfer_config": TransferConfig(use_threads=False),
            "max_memory_size": 8 * 2**20,
        }
