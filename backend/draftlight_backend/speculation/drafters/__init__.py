"""Drafters propose tokens, and the verifier decides which of them stay."""
