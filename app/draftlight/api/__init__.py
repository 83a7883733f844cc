"""This part serves the OpenAI-compatible API."""
