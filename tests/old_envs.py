"""Envs in every API that users have written. They share one rule, so that their trajectories compare."""

import gym
import gymnasium
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

LENGTH = 5


class Walk:
    """Shows a random number, pays the action, and times out after `LENGTH` steps."""

    library = gym
    metadata = {"render.modes": ["ansi"]}  # noqa: RUF012

    def __init__(self, env_config=None):
        self.observation_space = self.library.spaces.Box(0.0, 1.0, (1,), np.float32)
        self.action_space = self.library.spaces.Discrete(2)
        self.random, self.difficulty, self.is_closed = np.random.RandomState(), 1, False

    def look(self):
        return self.random.uniform(size=1).astype(np.float32)

    def begin(self, seed=None):
        self.steps = 0
        if seed is not None:
            self.random.seed(seed)
        return self.look()

    def five(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.look(), float(action), False, self.steps == LENGTH, {}

    def four(self, action):
        observation, reward, _, timed_out, _ = self.five(action)
        return observation, reward, timed_out, {"TimeLimit.truncated": True} if timed_out else None

    def render(self, mode="human"):
        return mode

    def close(self):
        self.is_closed = True


class Gym21(Walk, gym.Env):
    step = Walk.four

    def seed(self, seed=None):
        self.random.seed(seed)

    def reset(self):
        return self.begin()


class Gym23(Walk, gym.Env):
    step = Walk.four

    def reset(self, *, seed=None, return_info=False, options=None):
        return (self.begin(seed), {}) if return_info else self.begin(seed)


class NewStepOldReset(Gym21):
    step = Walk.five


class SwallowsItsSeed(Gym21):
    def reset(self, **_):
        return self.begin()


class Gymnasium(Walk, gymnasium.Env):
    library, step = gymnasium, Walk.five
    metadata = {"render_modes": []}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.begin(seed), {}


class Gym26(Walk, gym.Env):
    step = Walk.five

    def reset(self, *, seed=None, options=None):
        return self.begin(seed), {}


class OnlyLooksMigrated(Gymnasium):
    step = Walk.four

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class OldPair(MultiAgentEnv):
    """One space for both agents. "late" is never paid, and gets no last observation at the time limit."""

    def __init__(self, env_config=None):
        super().__init__()
        self.observation_space = gym.spaces.Dict(
            steps=gym.spaces.Box(0, 9, (1,)), phase=gym.spaces.Discrete(2)
        )
        self.action_space = gym.spaces.Discrete(2, start=1)
        self.buffer = np.zeros(1, np.float32)

    def look(self, *agents):
        self.buffer[0] = self.steps
        return {agent: {"steps": self.buffer, "phase": self.steps % 2} for agent in agents}

    def reset(self):
        self.steps = 0
        return self.look("early", "late")

    def step(self, actions):
        assert set(actions.values()) <= {1, 2}, actions
        self.steps += 1
        if self.steps < LENGTH:
            return self.look("early", "late"), {"early": 1.0}, {"__all__": False}, {}
        return self.look("early"), {"early": 1.0}, {"__all__": True}, {"early": {"TimeLimit.truncated": True}}


class TodaysPair(MultiAgentEnv):
    def __init__(self, env_config=None):
        super().__init__()
        self.agents = self.possible_agents = ["early", "late"]
        self.observation_spaces = {
            "early": gymnasium.spaces.Box(0, 9, (1,)),
            "late": gymnasium.spaces.Box(0, 9, (2,)),
        }
        self.action_spaces = dict.fromkeys(self.agents, gymnasium.spaces.Discrete(2))

    def look(self):
        return {
            agent: np.full(space.shape, self.steps, np.float32)
            for agent, space in self.observation_spaces.items()
        }

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.look(), {}

    def step(self, actions):
        self.steps += 1
        return (
            self.look(),
            {"early": 1.0, "late": 0.0},
            {"__all__": self.steps == LENGTH},
            {"__all__": False},
            {},
        )
