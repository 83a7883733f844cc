"""This part plays rounds of speculative decoding. It knows token ids, and nothing of text."""
