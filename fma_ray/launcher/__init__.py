"""A launcher holds some of a node's devices and the engines on them. It runs without Ray."""
