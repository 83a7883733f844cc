"""This part turns logits into probabilities, and decides which draft tokens are accepted."""
