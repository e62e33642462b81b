"""Makes Ray RLlib safe to leave running. Call `safe_config()` once, before you build an algorithm."""

from safe_rllib.api import safe_config, status, uninstall
from safe_rllib.core.errors import SafeRLlibError

__all__ = ["SafeRLlibError", "safe_config", "status", "uninstall"]
