"""Engines behind one small protocol: token ids in, token ids and their logprobs out."""
