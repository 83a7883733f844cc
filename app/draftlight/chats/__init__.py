"""Chats as they are kept: their records, the database, and files to export and import."""
