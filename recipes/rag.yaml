# The three models of rag.py. They need no settings: each gets the share of the device that it
# needs, so all three stay awake. Run it with `fma serve recipes/rag.yaml`.
models:
  chat: HuggingFaceTB/SmolLM2-135M-Instruct
  embedder: sentence-transformers/all-MiniLM-L6-v2
  reranker: cross-encoder/ms-marco-MiniLM-L6-v2
