"""What the scheduler gains: on simulated engines, and through HTTP on those or on real ones."""
