"""The bridge's decisions, as pure functions from a `ClusterView` to a `Decision`.

A rule does no I/O and remembers nothing. Everything that must last is recorded on the Pods, so the
bridge can be killed after any step, and the next bridge reaches the same result.

A requester's life is in `binding` until it has a provider, and in `pairs` from then on. `providers`
looks after the providers that no requester holds.
"""
