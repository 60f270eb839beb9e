"""A real S3 server on loopback, and settings under which no S3 client looks for any other."""

import contextlib
import json

from pyarrow import fs

from tests.support.models import ROOT
from tests.support.processes import require_loopback_only, started
from tests.support.rig import until

WEED = ROOT / ".venvs/seaweedfs/bin/weed"
ENDPOINT = "127.0.0.1:8333"  # The network is the test's own, so every port is free.
KEY, SECRET = "tester", "not-for-the-log"


def confine_s3(monkeypatch):
    settings = {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def s3_uri(path, secret=SECRET):
    return f"s3://{KEY}:{secret}@{path}?scheme=http&endpoint_override={ENDPOINT}&region=us-east-1"


@contextlib.asynccontextmanager
async def running_s3(folder, bucket):
    """Gives the server's process, once the bucket takes files."""
    require_loopback_only()
    folder.mkdir()
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    client, _ = fs.FileSystem.from_uri(s3_uri(bucket) + "&allow_bucket_creation=true")

    def takes_files():
        assert process.poll() is None, (folder / "log").read_text()[-4000:]
        with contextlib.suppress(OSError):
            client.create_dir(bucket)
            with client.open_output_stream(f"{bucket}/ready") as file:
                file.write(b"yes")
            return True

    command = [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with started(command, folder / "log", cwd=folder) as process:
        await until(takes_files, seconds=180)
        yield process
