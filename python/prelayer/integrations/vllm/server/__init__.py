"""vLLM's OpenAI server, with each soft prompt as a model name."""
