"""Proves a recording exact, by scoring its trained tokens again."""
