"""This part saves chats and settings in SQLite. `ChatStore` is its entry point."""
