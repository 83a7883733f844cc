"""`-k auto` weighs what rounds cost against how often guesses are accepted."""
