"""`-k auto`: what rounds cost, how often guesses are kept, and the choice that follows from both."""
