"""Feeds: the complete groups of one shard or of many, handed to a trainer in order, with back-pressure."""
