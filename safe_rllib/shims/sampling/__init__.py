"""Shims on sampling and on the batches that it yields."""
