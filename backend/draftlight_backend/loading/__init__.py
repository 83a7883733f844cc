"""This part turns options into a ready engine: it finds, checks, downloads and loads a pair."""
