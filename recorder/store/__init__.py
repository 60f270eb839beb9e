"""The store: a folder of SQLite shards with one writer each. Its tables may change with any release.

A shard's format is its `PRAGMA user_version`. An older one is migrated, and a newer one refused.

| Path | Holds |
|---|---|
| `shard-000.sqlite` | A shard. While it is open, and after a crash, its newest commits are in `shard-000.sqlite-wal` |
| `shard-000.commits` | How many commits it has to have |
| `shard-000.worker` | How the next coordinator finds the worker that is running on it. Removing it ends that worker |
| `run-000.db` | The coordinator's database: groups, feeds, pauses, versions and engines |
| `run-000.pace` | The trainers' step sizes, by which producers are paced. A copy can do without it |
| `*.lock`, `*.stopping`, `*.writer@<host>`, `*.pruner@<host>` | Who has a file open |
| `shards/000` | The address of its last gateway. It also shows that the shard ought to exist |
| `reserve-000` | Up to 64 MiB, for pruning on a full disk. A copy can do without it |
| `tags.json`, `search.db` | The saved searches, and their index, which a copy can do without |
| `models/<digest>/` | The tokenizer and template that sessions were rendered with. `--model` accepts the folder |
"""
