"""A real S3 server on loopback: SeaweedFS, from conda-forge."""

import json
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session
import pytest

from tests.support.processes import free_port, wait_for
from tests.support.requirements import require
from tests.support.sharing import shared

KEY, SECRET, BUCKET = "test-key", "test-secret", "models"
KEY_THAT_MAY_NOT_DELETE = "no-delete-key"
KEY_OF_FEW_RIGHTS = "few-rights-key"  # a test denies it what it likes, in a bucket of its own

_USERS = [
    {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
    for key, actions in (
        (KEY, ["Admin"]),
        (KEY_THAT_MAY_NOT_DELETE, ["Read", "Write", "List"]),
        (KEY_OF_FEW_RIGHTS, ["Read", "Write", "List"]),
    )
]


def _weed():
    return require(shutil.which("weed"), "`weed` on PATH: micromamba create -p DIR -c conda-forge seaweedfs")


def _ports():
    """Each part of the server has a second port for gRPC, which would otherwise be 10,000 above the first."""
    return {f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")}


def admin(endpoint):
    return botocore.session.get_session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
    )


def deny(client, bucket, key, *actions):
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    rule = {"Effect": "Deny", "Principal": f"arn:aws:iam::*:user/{key}", "Action": actions, "Resource": resources}
    client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))


def _is_ready(process, endpoint, log):
    assert process.poll() is None, log.read_text()
    client = admin(endpoint)
    try:
        # After its first volume the server makes no other for 15 seconds, and a write that waited would be sent twice.
        for bucket in (BUCKET, "second"):
            if bucket not in [each["Name"] for each in client.list_buckets()["Buckets"]]:
                client.create_bucket(Bucket=bucket)
            client.put_object(Bucket=bucket, Key="ready", Body=b"x" * 4096)
        deny(client, BUCKET, KEY_THAT_MAY_NOT_DELETE, "s3:DeleteObject")
        return True
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return False


@contextmanager
def seaweed(folder):
    """A running server's endpoint."""
    ports = _ports()
    (folder / "users.json").write_text(json.dumps({"identities": _USERS}))
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3": "true",
        "s3.ip.bind": "127.0.0.1",
        "s3.config": folder / "users.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 128,  # each bucket takes seven
        "volume.minFreeSpace": 0,
    }
    log = folder / "weed.log"
    with log.open("w") as output:
        arguments = [_weed(), "server", *(f"-{flag}={value}" for flag, value in flags.items())]
        process = subprocess.Popen(arguments, cwd=folder, stdout=output, stderr=output)
    try:
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        wait_for(lambda: _is_ready(process, endpoint, log))
        yield endpoint
    finally:
        process.kill()
        process.wait()


def new_store(endpoint, monkeypatch):
    """The URL of an empty store. This process and its children find the server through the environment."""
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@contextmanager
def _server_of_the_run():
    with tempfile.TemporaryDirectory(prefix="s3-") as folder, seaweed(Path(folder)) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def s3_server(pytestconfig):
    if pytestconfig.option.markexpr == "not slow":  # for a test that asks only as it runs
        pytest.skip("the server takes long to start")
    _weed()
    return shared(pytestconfig, _server_of_the_run)


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    return new_store(s3_server, monkeypatch)
