"""Shims that bring the guards to every process of a run, and their findings back."""
