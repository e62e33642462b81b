"""`import safe_rllib.auto` is the one-line form of `safe_config()`."""

from safe_rllib import safe_config

safe_config()
