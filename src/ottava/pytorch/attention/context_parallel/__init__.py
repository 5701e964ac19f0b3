"""Attention over sequences whose tokens lie on several ranks. `ottava.common.context` defines chunks and subcalls.

`context` is the entry. It has `heads` trade tokens for heads (`a2a`), around `keys`, which attends to the keys of other
ranks (`p2p`, `all_gather`). For that, `routes` moves the keys, `shard` cuts out each subcall, and `partials` merges.
`contiguous` stands in for all of that where a rank holds one piece of a packed batch, not chunks of each sequence.
"""
