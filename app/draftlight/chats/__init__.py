"""This part holds chats: their records, the database, and the files to export and import."""
