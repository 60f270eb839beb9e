"""Miles's and slime's own parsers, rollout managers and drivers, over the real router."""
