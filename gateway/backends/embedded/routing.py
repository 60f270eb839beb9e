"""Sees which experts a mixture-of-experts model sends each token to."""

from typing import Any

import torch


class Routing:
    """transformers hands each layer's `experts` module the indices that its router chose."""

    def __init__(self, network: Any) -> None:
        self._layers: list[torch.Tensor] = []
        modules = [module for name, module in network.named_modules() if name.endswith(".experts")]
        self._hooks = [module.register_forward_pre_hook(self._note, with_kwargs=True) for module in modules]

    def take(self) -> torch.Tensor | None:
        """The routes of the last forward pass, shaped (tokens, layers, experts for a token). None if it had none."""
        layers, self._layers = self._layers, []
        return torch.stack(layers, dim=1).to(torch.int16) if layers else None

    def forget(self) -> None:
        self._layers = []

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        self._layers += [value.flatten(0, -2) for value in given if not value.is_floating_point()][:1]
