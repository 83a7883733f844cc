"""A backend is one way to run a model. The memory estimate and the load both ask it."""
