import httpx
import pytest
import respx

from trainer_bridge.client.control import Control, ControlError


@pytest.mark.parametrize(("waits_for_start", "first_tries"), [(True, 3), (False, 1)])
async def test_a_silent_address_is_retried_only_if_a_gateway_is_expected_there(
    monkeypatch, waits_for_start, first_tries
):
    monkeypatch.setattr("trainer_bridge.client.control.RETRY_DELAYS", (0, 0))
    control = Control("http://gateway.invalid", None, waits_for_start=waits_for_start)
    refused = httpx.ConnectError("refused")
    with respx.mock(base_url=control.url) as network:
        route = network.get("/policy").mock(side_effect=refused)
        with pytest.raises(ControlError, match="No gateway answers"):
            await control.policy()
        assert route.call_count == first_tries

        route.side_effect = [httpx.Response(200, json={"n": 1}), refused, httpx.Response(200, json={"n": 2})]
        assert [await control.policy(), await control.policy()] == [{"n": 1}, {"n": 2}]
    await control.close()
