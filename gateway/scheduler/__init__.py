"""Every wait before an engine call, and where the call goes."""
