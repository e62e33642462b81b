"""Shims that let one env and one script run on every Ray release."""
