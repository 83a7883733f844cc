"""This part exports a chat as JSON or Markdown, and imports it from JSON."""
