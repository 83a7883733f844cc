"""The experiments that the page runs: the race, the sweep of k, and draws through each rule."""
