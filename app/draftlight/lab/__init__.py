"""This part holds the page's experiments: tuning, the race, and draws through each rule."""
