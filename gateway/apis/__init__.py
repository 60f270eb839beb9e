"""The APIs that harnesses call. Each translates to and from `gateway.request`, so nothing behind them sees which."""
