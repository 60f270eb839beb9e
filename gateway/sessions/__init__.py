"""The sessions that a gateway serves: finding them, matching their requests, and judging how they ended."""
