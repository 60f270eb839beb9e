"""The model and the engines that sample it: the pool, the pause, versions and probes."""
