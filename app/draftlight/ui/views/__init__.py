"""These modules present chats, tokens and models as escaped HTML or plain data."""
