"""Shims that keep checkpoints whole and exact, and correct results that RLlib gets wrong."""
