"""These are the routes that the page's own scripts call."""
