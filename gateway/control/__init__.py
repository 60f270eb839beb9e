"""The coordinator, which owns what belongs to the whole run, and its workers, which serve turns and keep shards."""
