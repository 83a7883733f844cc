"""This internal package is the decoder. docs/architecture.md shows how its parts fit together."""
