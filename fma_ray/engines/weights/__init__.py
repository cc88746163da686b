"""Keeping a model's weights in a weight image while its engine sleeps.

A weight image (`ImageFile`) is an exact copy of the weights, in host memory or on the disk. It is
made once, so a sleep copies nothing. `ImageBackedWeights` ties a model's tensors to their image,
and cpu.py and gpu.py say what a sleep and a wake do on each kind of device.

vLLM's workers and the torch engine share this code. It needs only torch, so a GPU machine with
nothing else installed can test and time it.
"""
