"""From a store to a file of training rows."""
