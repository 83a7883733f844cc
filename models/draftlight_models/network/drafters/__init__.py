"""These are the networks of the trained drafters. Each offers a few routines, which a step runs."""
