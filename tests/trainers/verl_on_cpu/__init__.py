"""What verl needs to train without a GPU, added through its own registries: a platform, and a rollout server."""
