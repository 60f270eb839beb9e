"""The store: a folder of SQLite shards with one writer each. `docs/data.md` gives the format."""
