"""All that fma-ray knows of vLLM (0.32 to 0.35).

`driver`, `flags` and `installation` run outside the engine, and never import vLLM. `server` and
`patches` run in its API server, and the two workers in the processes that hold the weights.
"""
