"""Makes Ray RLlib safe to leave running. Call `safe_config()` once, before you build an algorithm."""

from safe_rllib.api import safe_config, status, uninstall
from safe_rllib.core.errors import SafeRLlibError
from safe_rllib.envs.choice import adapt_env

__all__ = ["SafeRLlibError", "adapt_env", "safe_config", "status", "uninstall"]
