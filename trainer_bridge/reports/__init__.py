"""Figures about a run: its health, and how far it is off policy."""
