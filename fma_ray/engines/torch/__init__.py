"""The torch engine: `transformers` on a CPU or one GPU, for nodes that have no vLLM.

`driver` runs in the launcher. `server` is what the launcher starts, and it imports `engine`, which
passes each request to `generation_routes` or `pooling_routes`. Those turn it into jobs, one for
each choice or input. `batcher` runs the jobs of all requests together, in the steps that `steps`
plans, through the runner in `generation` or in `pooling`. `loaded_model` loads a model as its kind:
`tokenization` has its tokenizer, `network` its weights, and `lora` its adapters.
"""
