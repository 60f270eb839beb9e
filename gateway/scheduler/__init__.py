"""Every wait before an engine call, and where the call goes: each policy's pause, its engines and their caches."""
