"""This part holds the page's experiments: the race, the sweep of k, and draws through each rule."""
