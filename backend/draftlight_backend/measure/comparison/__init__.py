"""This part ranks drafters by replaying replies that the target has already written."""
