"""The same models taking turns on fma-ray, Ollama, llama.cpp and stock vLLM."""
