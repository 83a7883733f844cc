"""This part turns messages into token ids, and token ids back into bytes."""
