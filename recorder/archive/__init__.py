"""Copies of a store's sessions as Parquet files, on any file system. Importing a module here imports pyarrow."""
