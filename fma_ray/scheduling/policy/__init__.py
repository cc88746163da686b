"""The scheduler's rules, as functions that read the state and change nothing.

Each module answers one question for the planner:

- `preemption`: who goes first, which engines make room, and when their time slices end.
- `placement` and `estimates`: on which devices a model should wake or start.
- `eviction` and `retention`: whether a sleeper budget is broken, and which sleeper then goes.
- `tiers`: whether a sleeper's weights belong in host memory or on the disk.
- `replicas`: how many of a model's engines should be awake.
- `prewarm`: which models deserve an engine that nobody waits for.
- `unmet_demand`: what more GPUs would be used for.
"""
