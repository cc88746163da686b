"""Keeping a model's weights in a weight image while its engine sleeps.

A weight image (`ImageFile`) is an exact copy of the weights, in host memory or on the disk. It is
made once, so a sleep copies nothing. `ImageBackedWeights` ties a model's tensors to their image,
and cpu.py and gpu.py say what a sleep and a wake do on each kind of device.

An engine that several models share keeps an image for each of them, and swaps between the images.
proof.py checks the first load of such a model.

vLLM's workers and the torch engine share this code. It needs only torch, so a GPU machine with
nothing else installed can test and time it.
"""
