"""Keeping a model's weights in an image while its engine sleeps.

vLLM's workers and the built-in engine share this code. It needs only torch, so a machine with
nothing else can test and time it.
"""
