"""A real S3 server on loopback: SeaweedFS."""

import json
import signal
import subprocess
from contextlib import contextmanager

import boto3

from kimo.core.child_processes import die_with_parent
from kimo.stack import programs
from tests.support.waiting import eventually, free_port

KEY, SECRET = "kimo", "bucket-secret"


@contextmanager
def s3_server(folder):
    """Run the server, and yield the environment variables that make Kimo use it."""
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [
        programs.fetch("seaweedfs=4") / "weed",
        "server",
        "-s3",
        f"-dir={folder}",
        f"-s3.config={folder}/s3.json",
    ]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += [
        "-master.volumeSizeLimitMB=64",
        "-volume.max=20",
        "-master.electionTimeout=200ms",
        "-master.heartbeatInterval=50ms",
    ]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, preexec_fn=die_with_parent(signal.SIGKILL)
        ) as server,
    ):
        try:
            client = boto3.client(
                "s3", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
            )
            eventually(lambda: client.create_bucket(Bucket="objects"), 90)
            eventually(lambda: client.put_object(Bucket="objects", Key="trial", Body=b"1"), 60)
            yield {
                "KIMO_OBJECTS": "s3://objects/kimo",
                "KIMO_S3_ENDPOINT": endpoint,
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()
