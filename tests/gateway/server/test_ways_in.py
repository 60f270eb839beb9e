"""Bodies that are compressed with zstd, and sessions that a header picks."""

import json

import pytest

from gateway.errors import SetupError
from gateway.server.intake import zstd
from gateway.settings import GatewaySettings
from tests.support.rig import user

HELLO = {"messages": [user("Hello.")]}
BODY = json.dumps(HELLO).encode() + b" " * 600_000


def with_a_large_window(body):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    return packer.compress(body) + packer.flush()


async def test_a_body_may_be_zstd(rig):
    tries = [
        (zstd.compress(BODY), 200, "Done."),
        (zstd.compress(BODY[:9]) + zstd.compress(BODY[9:]), 200, "Done."),
        (zstd.compress(BODY)[:-3], 400, "cut short"),
        (BODY[:99], 400, "can't be decompressed"),
        (with_a_large_window(BODY), 400, "too much memory"),
    ]
    for body, status, words in tries:
        headers = {"Content-Encoding": "zstd"}
        response = await rig.http.post("/sessions/s/v1/chat/completions", content=body, headers=headers)
        assert (response.status_code, words in response.text) == (status, True), response.text


async def test_a_header_picks_the_session_under_one_base_url(start):
    rig = await start(session_header="X-Session-ID")

    async def status(path="", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return (await rig.http.post(f"{path}/v1/chat/completions", json=HELLO, headers=headers)).status_code

    for name in ("one", "two", "one"):
        assert await status(x_session_id=name, authorization="Bearer shared") == 200
    assert await status("/sessions/three", x_session_id="one") == 200
    assert {each["id"]: len(each["turns"]) for each in await rig.trajectories()} == {"one": 2, "two": 1, "three": 1}

    created = await rig.session()
    assert await status(x_session_id=created.id, authorization="Bearer shared") == 200
    assert len((await created.trajectory())["turns"]) == 1
    assert await status(f"/sessions/{created.id}", x_session_id=created.id, authorization="Bearer shared") == 401
    assert await status(x_session_id="../no") == 400


@pytest.mark.parametrize(
    ("flags", "cause"), [({"admin_key": "k"}, "--admin-key"), ({"session_header": "X Id"}, "name of a header")]
)
def test_a_session_header_that_cannot_work_is_refused(flags, cause):
    with pytest.raises(SetupError, match=cause):
        GatewaySettings(**{"model": "m", "session_header": "X-Id"} | flags)
