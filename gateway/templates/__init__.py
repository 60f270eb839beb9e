"""Messages to ids by the model's own template, and sampled ids back to a message."""
