"""Tests of the benchmarks' own code: their timing, checks and reports."""
