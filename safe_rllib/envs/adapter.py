"""What all adapters share, and the one that gives a single-agent env gymnasium's API."""

from typing import Any, Dict, Optional, Tuple

import gymnasium

from safe_rllib.envs import protocol, spaces

_METADATA = {"render.modes": "render_modes", "video.frames_per_second": "render_fps"}


class Adapter:
    """Stands in for `env`, whose attributes can be read and set through it.

    Args:
        horizon: Truncate each episode after this many steps.
        zero_based: Show discrete action spaces as starting at 0, and shift the actions back.
        render_mode: For an env whose `render` takes the mode.
    """

    def __init__(
        self,
        env: Any,
        horizon: Optional[int] = None,
        zero_based: bool = False,
        render_mode: Optional[str] = None,
    ) -> None:
        metadata = dict(getattr(env, "metadata", None) or {})
        metadata.update({new: metadata[old] for old, new in _METADATA.items() if old in metadata})
        vars(self).update(
            env=env,
            metadata={"render_modes": [], **metadata},
            render_mode=render_mode or getattr(env, "render_mode", None),
            observation_space=None,
            action_space=None,
            _horizon=horizon,
            _zero_based=zero_based,
            _steps=0,
            _next_seed=None,
            _is_plain=False,  # Whether steps need no more than a change of form. The first one shows it.
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "env" not in vars(self):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or hasattr(type(self), name) or not hasattr(self.env, name)
        (object.__setattr__ if is_own else setattr)(self if is_own else self.env, name, value)

    def __str__(self) -> str:
        return f"<{type(self).__name__}{self.env}>"

    def seed(self, seed: Optional[int] = None) -> Any:
        """Seed the next `reset`."""
        self._next_seed = seed
        return [seed]

    def render(self, mode: Optional[str] = None, **keywords: Any) -> Any:
        mode = mode or self.render_mode
        if mode and protocol.takes(self.env, "mode", "render"):
            keywords["mode"] = mode
        return self.env.render(**keywords)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _convert_spaces(self, library: Any) -> None:
        self.observation_space = spaces.convert(getattr(self.env, "observation_space", None), library)
        self.action_space = self._convert_actions(getattr(self.env, "action_space", None), library)

    def _convert_actions(self, space: Any, library: Any) -> Any:
        return (spaces.zero_based if self._zero_based else spaces.convert)(space, library)

    def _reset(self, seed: Optional[int], options: Optional[Dict[str, Any]]) -> Tuple[Any, Any]:
        seed, self._next_seed, self._steps = self._next_seed if seed is None else seed, None, 0
        observation, info = protocol.with_info(
            protocol.reset(self.env, seed, options), self.observation_space
        )
        return self._fitted(observation), info

    def _fitted(self, observation: Any) -> Any:
        return spaces.fitted(observation, self.observation_space)

    def _step_in_full(self, action: Any) -> Tuple[Any, ...]:
        shifted = spaces.shift_back(action, self.action_space)
        observation, reward, terminated, truncated, info = protocol.five_parts(self.env.step(shifted))
        fitted = self._fitted(observation)
        self._is_plain = fitted is observation and shifted is action and not self._horizon and not self._steps
        return fitted, reward, terminated, self._count_step() or truncated, info

    def _count_step(self) -> bool:
        """Returns whether the horizon is reached."""
        self._steps += 1
        return bool(self._horizon and self._steps >= self._horizon)


class GymnasiumAdapter(Adapter, gymnasium.Env):  # type: ignore[misc]
    """A single-agent env of any API, as a `gymnasium.Env`."""

    def __init__(self, env: Any, **options: Any) -> None:
        super().__init__(env, **options)
        self._convert_spaces(gymnasium)

    def reset(self, *, seed: Optional[int] = None, options: Optional[Dict[str, Any]] = None) -> Any:
        gymnasium.Env.reset(self, seed=None if seed is None else int(seed))
        return self._reset(seed, options)

    def step(self, action: Any) -> Any:
        return protocol.five_parts(self.env.step(action)) if self._is_plain else self._step_in_full(action)
