"""Records which experts a mixture-of-experts model sends each token to."""

from typing import Any

import torch


class Routing:
    """Watches the input of each layer's `experts` module, where transformers passes the router's choices."""

    def __init__(self, network: Any) -> None:
        self._layers: list[torch.Tensor] = []
        modules = [module for name, module in network.named_modules() if name.endswith(".experts")]
        self._hooks = [module.register_forward_pre_hook(self._record, with_kwargs=True) for module in modules]

    def take(self) -> torch.Tensor | None:
        """Return and forget the routes of the last forward pass, or None if it had none.

        They are shaped (tokens, layers, experts for a token).
        """
        layers = self._layers
        self._layers = []
        return torch.stack(layers, dim=1).to(torch.int16) if layers else None

    def forget(self) -> None:
        """Drop what was recorded of a forward pass that failed part of the way through."""
        self._layers = []

    def remove(self) -> None:
        """Take the hooks off the network."""
        for hook in self._hooks:
            hook.remove()

    def _record(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Models pass the choices in different places, but always as the first tensor of integers."""
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and not value.is_floating_point():
                self._layers.append(value.flatten(0, -2))
                return
