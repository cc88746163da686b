"""The vLLM engine kind: all that fma-ray knows about vLLM's releases 0.32 to 0.35.

`driver`, `flags`, `lora_flags`, `swap_rules` and `installation` run in the launcher and the CLI,
and never import vLLM. Nor does `estimate`, which profiles a model with `model_options`,
`run_settings`, `context_length`, `weight_layout` and `footprint`.

A running vLLM is a tree of processes. The *API server* answers HTTP; `server`, `middleware` and
`patches` run there, as do `pauser`, `progress` and `pause_rules`, which pause its requests, and
`swap`, `adapter_loader` and `served_kind`. It starts an *engine core*, which batches the requests,
and *workers*, which hold the weights and run the model. fma-ray gives vLLM its own worker classes,
in `gpu_worker` and `cpu_worker`, which keep the weights in a weight image. They use
`worker_checkpoint` in a swap, and `worker_adapters` and `cpu_lora` for adapters.
"""
