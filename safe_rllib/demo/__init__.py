"""`safe-rllib demo`, and the toy task that it shares with the tests and benchmarks."""
