"""Follows the episodes of one worker's envs, step by step, in a form that every API stack can give."""

import copy
import math
import time
from dataclasses import dataclass, field
from typing import Any, Collection, Dict, Mapping, NamedTuple, Optional, Set

import numpy as np
import tree

from safe_rllib.core import releases
from safe_rllib.core.errors import ActionError, SamplingError
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.verdict import Episode
from safe_rllib.envs import values

ALL = "__all__"
ByAgent = Mapping[Any, Any]

_STEPS_TO_PROBE_FOR_REUSE = 20
_STEPS_BETWEEN_LENGTH_CHECKS = 500
_SUSPICIOUS_LENGTH = 10_000
# Where a worker waits for whole episodes, it stops at these. The longest Atari episodes have 27,000 steps.
_LONGEST_EVALUATION_EPISODE = 50_000
_LONGEST_WHOLE_EPISODE = 1_000_000


class Mend(NamedTuple):
    """What RLlib gets in place of a bad step: these observations, and no reward."""

    observations: Dict[Any, Any]
    truncates: bool  # A first observation cannot end its episode, so the step after it does.


@dataclass
class _Trace:
    last_good: Dict[Any, Any] = field(default_factory=dict)  # For each agent that has not ended.
    began: float = field(default_factory=time.monotonic)
    last_live_step: int = 0
    is_spoiled: bool = False


class Monitor:
    def __init__(self, worker: Any) -> None:
        config = releases.config_of(worker)
        index = getattr(worker, "worker_index", 0) or 0
        self._ledger = ledger_of(worker)
        if index > 0:
            self._ledger.collect_from(None)  # A restarted worker samples before the roll is next called.
        self._name = f"{'evaluation ' if config['in_evaluation'] else ''}worker {index}"
        self._episodes: Dict[Any, Episode] = {} if config["in_evaluation"] else self._ledger.open_episodes
        self._traces: Dict[Any, _Trace] = {}
        self._observations = values.Observations()
        self._envs_seen: Set[Any] = set()
        self._probes_left, self._must_copy = _STEPS_TO_PROBE_FOR_REUSE, False
        self._longest_ended = 0

        horizon = releases.setting(config, "ignored_horizon")
        self._horizon = horizon if isinstance(horizon, int) and horizon > 0 else -1
        self._step_limit = _LONGEST_WHOLE_EPISODE if config["batch_mode"] == "complete_episodes" else math.inf
        self._seconds_limit = 0.0
        if config["in_evaluation"] and config["evaluation_duration_unit"] == "episodes":
            self._step_limit = _LONGEST_EVALUATION_EPISODE
            self._seconds_limit = config.get("evaluation_sample_timeout_s", 0) or math.inf

    def check_actions(self, actions: Any) -> None:
        for action in values.non_finite_fields(actions):
            self._ledger.fail(
                ActionError(
                    f"The model gave an action that is not finite, in {self._name}: "
                    f"{values.describe('actions', action)}. The env is not to blame.\n{ActionError.ADVICE}"
                )
            )

    def forget(self, env_id: Any) -> None:
        """The env's episode is over, so its next observation is a first one."""
        self._traces.pop(env_id, None)
        self._longest_ended = max(self._longest_ended, self._episodes.pop(env_id, Episode()).length)

    def forget_all(self) -> None:
        for env_id in list(self._traces):
            self.forget(env_id)

    def observe(
        self, env_id: Any, observations: ByAgent, rewards: ByAgent, ended: Collection[Any]
    ) -> Optional[Mend]:
        """Take in what one env has returned. `ended` holds the agents that are done, and perhaps `ALL`."""
        trace = self._traces.get(env_id)
        if trace is None:
            return self._begin(env_id, observations)
        episode = self._episodes[env_id]
        self._ledger.envs.steps += 1
        reward = sum(map(_number, rewards.values()))
        if trace.is_spoiled or self._is_bad(env_id, observations, {} if math.isfinite(reward) else rewards):
            self.forget(env_id)
            return Mend(self._mended(trace.last_good), truncates=True)

        episode.length += 1
        episode.total_reward += reward
        if ALL in ended:
            self.forget(env_id)
            return None
        self._remember(trace, observations)
        for agent in ended:
            trace.last_good.pop(agent, None)
        if trace.last_good:
            trace.last_live_step = episode.length
        if episode.length % _STEPS_BETWEEN_LENGTH_CHECKS == 0 or episode.length == self._horizon + 1:
            self._check_length(env_id, episode.length, trace)
        return None

    def _begin(self, env_id: Any, observations: ByAgent) -> Optional[Mend]:
        trace = self._traces[env_id] = _Trace()
        self._episodes[env_id] = Episode()
        trace.is_spoiled = self._is_bad(env_id, observations, {})
        self._envs_seen.add(env_id)
        self._remember(trace, observations)
        return Mend(self._mended(observations), truncates=False) if trace.is_spoiled else None

    def _is_bad(self, env_id: Any, observations: ByAgent, rewards: ByAgent) -> bool:
        for agent, observation in observations.items():
            fault = self._observations.first_fault(observation, env_id not in self._envs_seen)
            if fault:
                return self._record(env_id, agent, values.describe("observation", fault))
        for agent, reward in rewards.items():
            for fault in values.non_finite_fields(reward):
                return self._record(env_id, agent, values.describe("reward", fault))
        return False

    def _record(self, env_id: Any, agent: Any, what: str) -> bool:
        step = self._episodes[env_id].length + 1 if self._traces[env_id].last_good else 0
        self._ledger.bad_env_step(
            f"{what} in {self._name}, env {env_id}, agent {agent!r}, at step {step} of its episode.\n"
            "Next step: find where the env computes that value. If it is an infinity that you mean, put it "
            "in a field whose name has 'mask' in it, or pass disable=['env_values']."
        )
        return True

    def _mended(self, observations: ByAgent) -> Dict[Any, Any]:
        """Zeros stand in only where there is no good observation to repeat."""
        return {
            agent: values.zeroed(seen) if self._observations.first_fault(seen, False) else seen
            for agent, seen in observations.items()
        }

    def _remember(self, trace: _Trace, observations: ByAgent) -> None:
        """Copy observations only if the env writes each into the same buffer, as its first steps show."""
        if self._probes_left and trace.last_good:
            self._probes_left -= 1
            arrays = [
                [leaf for leaf in tree.flatten(list(seen.values())) if isinstance(leaf, np.ndarray)]
                for seen in (observations, trace.last_good)
            ]
            self._must_copy = self._must_copy or any(map(np.may_share_memory, *arrays))
        trace.last_good.update(copy.deepcopy(observations) if self._must_copy else observations)

    def _check_length(self, env_id: Any, length: int, trace: _Trace) -> None:
        advice = "If that is not meant, have the env end its episodes, as gymnasium's TimeLimit wrapper does."
        if length - trace.last_live_step >= _STEPS_BETWEEN_LENGTH_CHECKS:
            advice = (
                "All its agents are done, but the env has not set '__all__' to True, which RLlib waits for."
            )
        elif length > self._horizon > 0:
            advice = (
                f"This Ray ignores horizon={self._horizon}: wrap the env in gymnasium's TimeLimit instead."
            )
        elif length < max(_SUSPICIOUS_LENGTH, 10 * self._longest_ended) and length < self._step_limit:
            return
        where = f"{self._name}, env {env_id}"
        story = f"An episode in {where}, looks as if it will never end: it has {length:,} steps."
        self._ledger.envs.remarks.setdefault("endless episode", f"{story} {advice}")
        if length >= self._step_limit and time.monotonic() - trace.began > self._seconds_limit:
            raise SamplingError(
                f"{story} The worker cannot return before it does. {advice} For an evaluation that is "
                "just long, raise evaluation_sample_timeout_s or set evaluation_duration_unit='timesteps'."
            )


def _number(reward: Any) -> float:
    if isinstance(reward, (float, int, np.number)):
        return float(reward)
    return 0.0 if reward is None else float(np.sum(reward))
