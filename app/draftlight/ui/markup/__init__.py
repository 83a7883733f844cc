"""These modules render a reply's Markdown, code and maths, and keep each token's highlight."""
