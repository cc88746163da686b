"""Helpers for trying the dual-Pods protocol on the test control plane.

`namespace` is the user's side, and `servers` runs fma-ray with its bridge against that namespace.
"""
