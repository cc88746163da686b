"""Everything about a model's files: finding, downloading, checking and identifying them.

- `locations` finds a model on this machine, in a directory or in the hub's cache.
- `hub` looks models up on the Hugging Face hub, and downloads them. `hub_repository` reads parts
  of a repository without a download.
- `validation` says why a directory or a repository cannot be served.
- `checkpoint` reads the size and the type of the weights.
- `summary` reads a model's small files, here or on the hub. From them, `kinds` tells what the model
  does, and `network_shape` gives its sizes, with `layers` and `network_settings`.
- `adapter` reads and checks a LoRA adapter, with `adapter_shapes`. `adapter_hub` downloads one.
- `signature` describes all of a model but its weights' values, with `normal_forms`.
- `gguf_names` chooses among GGUF files, and `gguf_header` parses one. `gguf_files` finds them on
  this machine, and `gguf_hub` on the hub.
- `identity` tells whether local files have changed.

This package also runs under vLLM's interpreter. So it uses only the standard library, and imports
`huggingface_hub` and its `tqdm` inside the functions that need them.
"""
