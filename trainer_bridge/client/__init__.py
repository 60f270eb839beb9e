"""A trainer's side of a gateway: the Recorder, its sessions, and running agents in them."""
