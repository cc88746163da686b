"""The torch engine: `transformers` on a CPU or one GPU, for nodes that have no vLLM.

`driver` runs in the launcher. `server` is what the launcher starts, and it imports `engine`, which
answers the routes. `loaded_model` holds the model and makes every call to `transformers`.
"""
