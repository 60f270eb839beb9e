"""The wire APIs. Each is a thin translation to `gateway.request`, and nothing behind them knows which was called."""
