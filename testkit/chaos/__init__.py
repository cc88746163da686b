"""Injecting faults into a running cluster, and judging what its clients saw."""
