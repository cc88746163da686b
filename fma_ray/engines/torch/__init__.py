"""The torch engine: `transformers` on a CPU or one GPU, for nodes that have no vLLM.

`driver` runs in the launcher. `server` is what the launcher starts, and it imports `engine`, which
answers the routes. `loaded_model` holds the tokenizer and the limits, `network` the weights, and
`lora` the adapters.
"""
