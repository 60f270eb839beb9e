import itertools
import time

import httpx
import pytest
import respx

from tests.trainer_bridge.client.simulated import on_virtual_time
from trainer_bridge.client.control import Control, ControlError


@pytest.mark.parametrize(("waits_for_start", "first_tries"), [(True, 11), (False, 1)])
@on_virtual_time
async def test_a_silent_address_is_retried_only_if_a_gateway_is_expected_there(waits_for_start, first_tries):
    control = Control("http://gateway.invalid", None, waits_for_start=waits_for_start)
    refused = httpx.ConnectError("refused")
    with respx.mock(base_url=control.url) as network:
        route = network.get("/policy").mock(side_effect=refused)
        with pytest.raises(ControlError, match="No gateway answers"):
            await control.json("/policy")
        assert route.call_count == first_tries

        route.side_effect = [httpx.Response(200, json={"n": 1}), refused, httpx.Response(200, json={"n": 2})]
        assert [await control.json("/policy"), await control.json("/policy")] == [{"n": 1}, {"n": 2}]
    await control.close()


@pytest.mark.parametrize("away", [httpx.ConnectError("refused"), httpx.Response(502), httpx.Response(503)])
@pytest.mark.parametrize("call", ["create", "finish", "clock", "download"])
@on_virtual_time
async def test_every_call_outlasts_a_restart_of_five_minutes(away, call):
    control = Control("http://gateway.invalid", None)
    back_at = time.monotonic() + 300
    calls = {
        "create": lambda: control.create_session({}),
        "finish": lambda: control.finish_session("s", {}),
        "clock": lambda: control.json("/sessions/s/clock"),
        "download": lambda: control.trajectory("s"),
    }

    def answer(request):
        if request.url.path == "/policy":
            return httpx.Response(200, json={})
        if time.monotonic() >= back_at:
            return httpx.Response(409, text="Here again.")
        if isinstance(away, Exception):
            raise away
        return away

    with respx.mock() as network:
        network.route().mock(side_effect=answer)
        await control.json("/policy")
        with pytest.raises(ControlError, match="Here again"):
            await calls[call]()
    await control.close()


@on_virtual_time
async def test_only_a_restart_is_waited_for_that_long_and_only_once():
    control = Control("http://gateway.invalid", None)
    refused = httpx.ConnectError("refused")

    async def seconds_until_it_fails(fault, **how):
        began = time.monotonic()
        route.side_effect = itertools.repeat(fault)
        with pytest.raises(ControlError):
            await control.finish_session("s", {}, **how)
        return round(time.monotonic() - began)

    with respx.mock() as network:
        route = network.post()
        network.get().respond(json={})
        assert await seconds_until_it_fails(refused) == 30
        await control.json("/policy")
        assert await seconds_until_it_fails(httpx.Response(500)) == 30
        assert await seconds_until_it_fails(refused, is_brief=True) == 30
        assert await seconds_until_it_fails(refused) == 600
        assert await seconds_until_it_fails(refused) == 30
    await control.close()
