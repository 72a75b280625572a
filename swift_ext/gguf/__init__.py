"""`swift-ext export --to gguf`: a checkpoint as llama.cpp and Ollama take it."""
