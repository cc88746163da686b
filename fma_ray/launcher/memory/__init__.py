"""This package measures the memory that engines hold, and sizes the memory of new ones.

`tracker` takes the measurements for one engine. `footprint` interprets those of its GPUs, and
`host` reads those of host memory. `sizing` decides how much GPU memory a new engine may take, and
`share_fit` whether its share is large enough.
"""
