"""Shims on the update step. The modules with an underscore hold what several of them share."""
