"""`-k auto` weighs what rounds cost against how often draft tokens are accepted."""
