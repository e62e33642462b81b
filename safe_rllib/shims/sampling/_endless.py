"""Tells an episode that looks as if it will never end from one that is only long."""

import math
from typing import Any, Optional

from safe_rllib.core import releases

STEPS_BETWEEN_CHECKS = 500
_SUSPICIOUS_LENGTH = 10_000
# Where a worker waits for whole episodes, it stops at these. The longest Atari episodes have 27,000 steps.
_LONGEST_EVALUATION_EPISODE = 50_000
_LONGEST_WHOLE_EPISODE = 1_000_000


class Limits:
    """How long one worker's episodes may grow."""

    def __init__(self, config: Any) -> None:
        horizon = releases.setting(config, "ignored_horizon")
        self.horizon = horizon if isinstance(horizon, int) and horizon > 0 else -1
        self.longest_ended = 0
        self._steps = _LONGEST_WHOLE_EPISODE if config.get("batch_mode") == "complete_episodes" else math.inf
        self._seconds = 0.0
        if config.get("in_evaluation") and config.get("evaluation_duration_unit") == "episodes":
            self._steps = _LONGEST_EVALUATION_EPISODE
            self._seconds = config.get("evaluation_sample_timeout_s", 0) or math.inf

    def advice(self, length: int, steps_without_agents: int) -> Optional[str]:
        """What to do about an episode that looks endless, or `None` if it does not."""
        if steps_without_agents >= STEPS_BETWEEN_CHECKS:
            return (
                "All its agents are done, but the env has not set '__all__' to True, which RLlib waits for."
            )
        if length > self.horizon > 0:  # The shim `env_api` is off, or cannot reach this kind of env.
            return f"This Ray ignores horizon={self.horizon}: wrap the env in gymnasium's TimeLimit instead."
        if length >= min(max(_SUSPICIOUS_LENGTH, 10 * self.longest_ended), self._steps):
            return (
                "If that is not meant, have the env end its episodes, as gymnasium's TimeLimit wrapper does."
            )
        return None

    def blocks_worker(self, length: int, seconds: float) -> bool:
        return length >= self._steps and seconds > self._seconds
