"""Shims that cure no fault. Each saves RLlib some needless work, which pays for the guards."""
