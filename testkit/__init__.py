"""Doubles and cluster helpers, for the tests, the benchmarks and `make kubernetes`."""
