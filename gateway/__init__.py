"""Stands between a harness and an engine. `gateway.turn` is the place to start reading."""

__all__: list[str] = []
