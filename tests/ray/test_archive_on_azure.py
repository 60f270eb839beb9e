"""The archive on Azurite, whose namespace is flat, as that of an Azure account is by default."""

import base64
import contextlib
import hmac
import os
from urllib.parse import urlencode

import pytest
from pyarrow import fs

from tests.support.archives import assert_equal_to_its_store
from tests.support.models import ROOT
from tests.support.processes import require_loopback_only, started
from tests.support.rig import running_rig, until
from tests.support.stores import record_a_group

pytestmark = pytest.mark.ray

AZURITE = ROOT / ".venvs/azurite/node_modules/.bin/azurite-blob"
ENDPOINT = "127.0.0.1:10000"  # The network is the test's own, so every port is free.
ACCOUNT, KEY = "tester", b"not-for-the-log"


def signed_uri(path):
    """With a signature for the account, so that pyarrow looks for no other credentials."""
    terms = {
        "sp": "rwdlac",
        "ss": "b",
        "srt": "sco",
        "st": "",
        "se": "2999-01-01",
        "sip": "",
        "spr": "",
        "sv": "2019-12-12",
    }
    signature = hmac.digest(KEY, "\n".join([ACCOUNT, *terms.values(), ""]).encode(), "sha256")
    query = {name: value for name, value in terms.items() if value} | {"sig": base64.b64encode(signature)}
    return f"abfs://{ACCOUNT}@{ENDPOINT}/{path}?enable_tls=false&{urlencode(query)}"


@pytest.fixture
async def azure(tmp_path):
    require_loopback_only()
    client, _ = fs.FileSystem.from_uri(signed_uri("tapes"))

    def has_a_container():
        assert process.poll() is None, (tmp_path / "log").read_text()
        with contextlib.suppress(OSError):
            client.create_dir("tapes")
            return True

    command = [AZURITE, "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{base64.b64encode(KEY).decode()}"}
    with started(command, tmp_path / "log", cwd=tmp_path, env=environment) as process:
        await until(has_a_container, seconds=60)
        yield client


async def test_a_gateway_ships_to_a_flat_namespace_and_leaves_nothing_unfinished(azure, tmp_path):
    async with running_rig(tmp_path / "tape", archive=signed_uri("tapes/run")) as rig:
        await record_a_group(rig)
    assert_equal_to_its_store(signed_uri("tapes/run"), rig.store, tmp_path)
    assert [
        each.path for each in azure.get_file_info(fs.FileSelector("tapes", recursive=True)) if ".partial" in each.path
    ] == []
