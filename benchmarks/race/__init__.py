"""The race: the same models, switched in rotation on fma-ray, Ollama, llama.cpp and vLLM."""
