"""Each family writes tool calls in its own way. These formats read such calls, and give their grammars."""
