"""Doubles and cluster helpers, for the tests, the benchmarks and `make kubernetes`.

They are here so that the tests and the benchmarks need not import each other. None of this is
installed with fma-ray.
"""
