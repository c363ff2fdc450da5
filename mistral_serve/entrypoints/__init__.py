"""The ways in. Each translates its wire format to a `ChatRequest`, calls `LLM`, and translates back."""
