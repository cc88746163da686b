"""The simulator runs requests through the real scheduler, on simulated GPUs and a simulated clock.

Requests come from a CSV file (`trace.py`) or from a random generator (`workload.py`). `study.py` is
the entry point for `fma simulate`. It runs `simulator.py`, whose result `summary.py` condenses.
"""
