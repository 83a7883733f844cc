"""These turn a JSON Schema into a grammar: `enforceable` makes it plain, and `values` writes the rules."""
