"""This part turns messages into events: it fits the prompt, streams the text and counts the figures."""
