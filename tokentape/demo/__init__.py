"""A guessing game played by a real model through the gateway."""
