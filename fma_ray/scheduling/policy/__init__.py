"""The scheduler's rules, as functions that read the state and change nothing.

Each module answers one question for the planner:

- `preemption`: who goes first, which engines make room, and when their time slices end.
- `pausing`: whose requests may be paused, and when.
- `candidates`, `estimates` and `placement`: where a model can and should wake, swap in or start.
- `planned_devices`: where the plan of automatic shares wants a model.
- `resizing`: which engines are replaced when that plan changes.
- `swaps`: which engine a model may share, and when it needs its own.
- `eviction` and `retention`: whether a sleeper budget is broken, and which sleeper then goes.
- `tiers`: whether a sleeper's weights belong in host memory or on the disk.
- `kept_images`: where a swap's image goes, and which kept images are dropped.
- `replicas`: how many of a model's engines should be awake.
- `prewarm`: which models deserve an engine that nobody waits for.
- `unmet_demand`: what more GPUs would be used for.
"""
