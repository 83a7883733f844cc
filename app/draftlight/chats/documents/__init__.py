"""This part reads PDF and Word files, and picks the parts of a long file that the model is given."""
