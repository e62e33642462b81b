"""The adapter for Ray 2.0 to 2.2, which use gym."""

from typing import Any

import gym

from safe_rllib.envs import protocol
from safe_rllib.envs.adapter import Adapter


class GymAdapter(Adapter, gym.Env):  # type: ignore[misc]
    """A single-agent env of any API, as a `gym.Env` whose step has four parts."""

    def __init__(self, env: Any, **options: Any) -> None:
        super().__init__(env, **options)
        self._convert_spaces(gym)

    def reset(self, *, seed: Any = None, return_info: bool = False, options: Any = None) -> Any:
        first = self._reset(seed, options)
        return first if return_info else first[0]

    def step(self, action: Any) -> Any:
        return protocol.four_parts(self.env.step(action) if self._is_plain else self._step_in_full(action))
