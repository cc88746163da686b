"""Four ways to serve the same models on real vLLM, side by side."""
