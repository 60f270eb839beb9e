"""Images on their way to the model: from what a harness sent, to stored bytes, to a run of ids in a prompt."""
