"""`safe-rllib doctor`: examines the installed packages, a checkpoint or a log file."""
