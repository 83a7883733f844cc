"""This part gives the app a window of its own, and keeps it to one running instance."""
