"""Follows the episodes of one worker's envs, step by step, in a form that every API stack can give."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Dict, Mapping, NamedTuple, Optional, Sequence, Set

from safe_rllib.core import releases
from safe_rllib.core.errors import ActionError, SamplingError
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.verdict import Episode
from safe_rllib.envs import values
from safe_rllib.shims.sampling._endless import STEPS_BETWEEN_CHECKS, Limits

ALL = "__all__"
ONLY_AGENT = "agent0"
ByAgent = Mapping[Any, Any]
Rows = Callable[[Any], Sequence[Any]]


class Mend(NamedTuple):
    """What RLlib gets in place of a bad step: these observations, and no reward."""

    observations: Dict[Any, Any]
    truncates: bool  # A first observation cannot end its episode, so the step after it does.


@dataclass
class _Trace:
    episode: Episode = field(default_factory=Episode)
    last_good: Dict[Any, Any] = field(default_factory=dict)  # For each agent that has not ended.
    began: float = field(default_factory=time.monotonic)
    steps_without_agents: int = 0


class Monitor:
    def __init__(self, worker: Any) -> None:
        config = releases.config_of(worker)
        index = getattr(worker, "worker_index", 0) or 0
        self._ledger = ledger_of(worker)
        if index > 0:
            self._ledger.collect_from(None)  # A restarted worker samples before the roll is next called.
        self._name = f"{'evaluation ' if config.get('in_evaluation') else ''}worker {index}"
        self._episodes: Dict[Any, Episode] = {} if config.get("in_evaluation") else self._ledger.open_episodes
        self._traces: Dict[Any, _Trace] = {}
        self._limits = Limits(config)
        self._observations = values.Observations()
        self._envs_seen: Set[Any] = set()
        self._badly_begun: Set[Any] = set()
        self._last_good_batch: Any = None  # While there is one, it stands for each trace's `last_good`.
        self._keeper = values.Keeper()

    def check_actions(self, actions: Any) -> None:
        for action in values.non_finite_fields(actions):
            self._ledger.fail(
                ActionError(
                    f"The model gave an action that is not finite, in {self._name}: "
                    f"{values.describe('actions', action)}. The env is not to blame.\n{ActionError.ADVICE}"
                )
            )

    def is_open(self, env_id: Any) -> bool:
        return env_id in self._traces

    def forget(self, env_id: Any) -> None:
        """The env's episode is over, so its next observation is a first one."""
        if self._traces.pop(env_id, None):
            self._limits.longest_ended = max(self._limits.longest_ended, self._episodes.pop(env_id).length)
            self._badly_begun.discard(env_id)

    def forget_all(self) -> None:
        for env_id in list(self._traces):
            self.forget(env_id)

    def accept_batch(self, step: Sequence[Any], rewards: Sequence[float], rows_of: Rows) -> bool:
        """Take in a vector env's step if all of it is good. If not, each of its rows must be observed."""
        observations, terminated, truncated = step[0], step[2], step[-2]
        is_bad = values.non_finite_fields(observations) and self._observations.first_fault(
            observations, False
        )
        if not is_bad and math.isfinite(sum(rewards)) and not self._badly_begun:
            self._last_good_batch = self._keeper.keep(observations, self._last_good_batch)
            for env_id, reward in enumerate(rewards):
                trace = self._traces.get(env_id)
                if trace is None:
                    self._open(env_id)
                else:
                    self._advance(env_id, trace, reward, terminated[env_id] or truncated[env_id])
            return True
        if self._last_good_batch is not None:
            rows, self._last_good_batch = rows_of(self._last_good_batch), None
            for env_id, trace in self._traces.items():
                if trace.episode.length or not trace.last_good:  # Or else the env has been reset since.
                    trace.last_good = {ONLY_AGENT: rows[env_id]}
        return False

    def observe(
        self, env_id: Any, observations: ByAgent, rewards: ByAgent, ended: Collection[Any]
    ) -> Optional[Mend]:
        """Take in what one env has returned. `ended` holds the agents that are done, and perhaps `ALL`."""
        trace = self._traces.get(env_id)
        if trace is None:
            return self._begin(env_id, observations)
        reward = 0.0
        for own in rewards.values():
            reward += own if type(own) is float else values.number(own)
        is_suspect = values.non_finite_fields(observations) or not math.isfinite(reward)
        if env_id in self._badly_begun or (is_suspect and self._is_bad(env_id, observations, rewards)):
            self._ledger.envs.steps += 1
            self.forget(env_id)
            return Mend(self._mended(trace.last_good), truncates=True)
        trace.last_good.update(self._keeper.keep(observations, trace.last_good))
        for agent in ended:
            trace.last_good.pop(agent, None)
        trace.steps_without_agents = 0 if trace.last_good else trace.steps_without_agents + 1
        self._advance(env_id, trace, reward, ALL in ended)
        return None

    def _open(self, env_id: Any) -> _Trace:
        trace = self._traces[env_id] = _Trace()
        self._episodes[env_id] = trace.episode
        return trace

    def _begin(self, env_id: Any, observations: ByAgent) -> Optional[Mend]:
        trace = self._open(env_id)
        is_bad = self._is_bad(env_id, observations, {})
        self._envs_seen.add(env_id)
        trace.last_good.update(self._keeper.keep(observations, None))
        if not is_bad:
            return None
        self._badly_begun.add(env_id)
        return Mend(self._mended(observations), truncates=False)

    def _advance(self, env_id: Any, trace: _Trace, reward: float, is_over: bool) -> None:
        self._ledger.envs.steps += 1
        episode = trace.episode
        episode.length += 1
        episode.total_reward += reward
        if is_over:
            self.forget(env_id)
        elif episode.length % STEPS_BETWEEN_CHECKS == 0 or episode.length == self._limits.horizon + 1:
            self._check_length(env_id, trace)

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
        trace = self._traces[env_id]
        step = trace.episode.length + 1 if trace.last_good else 0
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

    def _check_length(self, env_id: Any, trace: _Trace) -> None:
        length = trace.episode.length
        advice = self._limits.advice(length, trace.steps_without_agents)
        if advice is None:
            return
        where = f"{self._name}, env {env_id}"
        story = f"An episode in {where}, looks as if it will never end: it has {length:,} steps."
        self._ledger.remark("endless episode", f"{story} {advice}")
        if self._limits.blocks_worker(length, time.monotonic() - trace.began):
            raise SamplingError(
                f"{story} The worker cannot return before it does. {advice} For an evaluation that is "
                "just long, raise evaluation_sample_timeout_s or set evaluation_duration_unit='timesteps'."
            )
