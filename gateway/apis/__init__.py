"""The APIs that harnesses call. Each translates to and from `gateway.request`, so nothing behind them sees which.

Sampling is the session's, so a harness's `temperature`, `top_p`, `top_k`, `min_p` and `seed` are overridden, as is a
limit on tokens above the session's. Penalties and `logit_bias` are too, unless the session allows them. A forced
`tool_choice` or a JSON format needs `allow: ["grammars"]`. Under `tool_choice: "none"` all tools stay in the prompt. A
field without effect is counted, and logged once by name. A body may be compressed with gzip, deflate or zstd.

The model sees every tool as a function: a custom one with the argument `input`, and one in a namespace as
`namespace__name`. One marked `defer_loading` is shown in the `tool_reference` or `tool_search_output` that loads it.
One that is added or removed later is announced in a system message. Hosted tools aren't offered.

A request to compact has the policy write a summary, as a side call. The model reads that as the user's when it is sent
back. A streamed reply's status line waits for `--keep-alive` seconds, so that early errors keep their codes.
"""
