"""What `tokentape run` does: one group, or a group for each task of a dataset."""
