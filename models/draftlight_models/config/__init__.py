"""This part reads a model's config.json into a checked description of its architecture."""
