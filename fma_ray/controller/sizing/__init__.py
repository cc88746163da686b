"""Finds out each model's kind and memory, and keeps the plan of automatic shares up to date.

- `collector.py` asks the launchers for profiles in the background, through `search.py`.
- `profiles.py` holds them for each revision, with the corrections that `corrections.py` decides on.
- `planning.py` makes a plan from them, and `sizer.py` gives it to the scheduler.
- `reporter.py` says what the status and the gateways show of a model.
"""
