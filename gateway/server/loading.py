"""From a gateway's settings to a policy: loads the model's text, checks its template, and adds the engines."""

import asyncio
import logging
from collections.abc import Mapping

from gateway.backends.base import Backend
from gateway.backends.embedded import require_local_extra
from gateway.errors import SetupError
from gateway.scheduler.policy import EMBEDDED, Policy
from gateway.settings import GatewaySettings
from gateway.templates.checks import PLAIN_CHAT, check_template
from gateway.templates.files import load_model_files
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")


async def load_policy(settings: GatewaySettings, own_engines: Mapping[str, Backend] | None = None) -> Policy:
    """The policy that `settings` describe, with the engines of this process. The coordinator gives it the servers.

    `own_engines` are backends that have no address, by their names.
    """
    own_engines = own_engines or {}
    runs_the_model = not (settings.engines or own_engines)
    if runs_the_model:
        require_local_extra("With no --engine, the gateway runs the model itself, and")
    model = await asyncio.to_thread(_load_model, settings, runs_the_model)
    policy = Policy(model, settings)
    try:
        for name, own in own_engines.items():
            await policy.add_engine(name, own, settings.labels)
        if runs_the_model:
            embedded = await asyncio.to_thread(_embedded_engine, settings, model)
            await policy.add_engine(EMBEDDED, embedded, settings.labels)
    except BaseException:
        await policy.close()
        raise
    return policy


def _load_model(settings: GatewaySettings, runs_the_model: bool) -> ChatModel:
    model = ChatModel(load_model_files(settings.model, settings.chat_template), settings.family)
    if not runs_the_model:  # Beside a forward pass, encoding costs too little to be worth a slower start.
        model.vocabulary.speed_up()
    for finding in check_template(model):
        if finding.status != "failed":
            continue
        if finding.check in PLAIN_CHAT:
            raise SetupError(f"The model fails the check {finding.check!r}. {finding.detail}")
        log.warning("The model fails the check %r. %s", finding.check, finding.detail)
    return model


def _embedded_engine(settings: GatewaySettings, model: ChatModel) -> Backend:
    # These import torch, which a gateway beside a server does without.
    from gateway.backends.embedded.engine import EmbeddedEngine
    from gateway.backends.embedded.weights import load_network

    network = load_network(settings.model, settings.device, settings.dtype)
    return EmbeddedEngine(network, model, settings.seed)
