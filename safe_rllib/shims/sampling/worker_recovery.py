"""Samples again when dead or slow workers left a batch empty, or else stops with the real cause.

Symptom: "KeyError: 'obs'" on an empty SampleBatch, iterations that train nothing, or a `train()` that hangs.
Cause: `synchronous_parallel_sample` returns nothing when no worker is healthy or none is on time, and a
worker that meets an exception exits without telling the driver which.
Upstream: https://github.com/ray-project/ray/issues/36056
"""

import json
import time
import traceback
from dataclasses import dataclass
from typing import Any, List

import numpy as np

from safe_rllib.core import releases
from safe_rllib.core.errors import SamplingError
from safe_rllib.core.ledger import Ledger, find, ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target

_RECOVERY = "_safe_rllib_recovery"

# Deaths of all workers in a row, with no sample between. RLlib waits a minute after each exception.
_MOST_DEATHS, _MOST_DEATHS_BY_EXCEPTION = 3, 2
_LONGER_WAIT_FACTOR, _SHORTEST_LONGER_WAIT = 10, 600.0


@dataclass
class Recovery:
    deaths: int = 0
    longer_wait: float = 0.0  # In place of `sample_timeout_s`, once that has proved too short.
    last_success: float = 0.0  # When the latest sample that arrived was asked for.
    steps_sampled: int = 0


def _recovery_of(group: Any) -> Recovery:
    recovery: Recovery = vars(group).setdefault(_RECOVERY, Recovery())
    return recovery


def _sample(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    group = kwargs["worker_set"]
    ledger = find(group)
    if ledger is None or ledger.algorithm() is None or not group.num_remote_workers():
        return wrapped(**kwargs)
    recovery, timeout = _recovery_of(group), kwargs.get("sample_timeout_s")
    longest_wait = max(_LONGER_WAIT_FACTOR * (timeout or 0), _SHORTEST_LONGER_WAIT)
    wait, is_slow = recovery.longer_wait, False
    while True:  # Each pass raises, counts a death, or moves to the longest wait, which it does once.
        asked = time.time()
        samples = wrapped(**{**kwargs, "sample_timeout_s": wait} if wait else kwargs)
        if not _is_empty(samples):
            recovery.deaths, recovery.last_success = 0, asked
            if is_slow:  # No longer than needed, or one worker that hangs would hold up the rest.
                recovery.longer_wait = max(2 * (time.time() - asked), timeout or 0)
            return samples
        ledger.judge.counters["empty_batches"] += 1
        if not group.num_healthy_remote_workers() or timeout is None:
            _revive(ledger, group)
        elif wait >= longest_wait:
            raise SamplingError(
                f"No worker has returned a sample in {wait:.0f} s, although they are alive.\nLikely cause: "
                "an env that hangs, or episodes that never end with batch_mode='complete_episodes'.\n"
                "Next step: see where they are with `ray stack`. If they are slow, raise sample_timeout_s."
            )
        else:
            wait, is_slow = longest_wait, not _last_words(group)  # After an exception, a worker sleeps.
            if is_slow:
                _contain(ledger, "slow workers", _slow(timeout, wait))


def _slow(timeout: float, wait: float) -> str:
    return (
        f"No worker returned a sample within sample_timeout_s={timeout:g}. Raise that setting, or lower "
        f"rollout_fragment_length. Until then, they get up to {wait:.0f} s."
    )


def _is_empty(samples: Any) -> bool:
    samples = samples[0] if isinstance(samples, tuple) else samples  # With the workers' metrics.
    return not any(map(len, samples if isinstance(samples, list) else [samples]))


def _between_steps(wrapped: Original, iteration: Any, args: Args, kwargs: Kwargs) -> Any:
    """For APPO and IMPALA, which sample asynchronously and would spin with no workers."""
    should_stop, algorithm = wrapped(*args, **kwargs), iteration.algo
    groups = releases.worker_groups(algorithm)
    if releases.is_asynchronous(algorithm) and groups and groups[0].num_remote_workers():
        recovery, sampled = _recovery_of(groups[0]), getattr(iteration, "sampled", 0)
        if sampled and sampled != recovery.steps_sampled:
            recovery.deaths, recovery.steps_sampled = 0, sampled
            recovery.last_success = iteration.time_start
        if not groups[0].num_healthy_remote_workers():
            _revive(ledger_of(algorithm), groups[0])
    return should_stop


def _revive(ledger: Ledger, group: Any) -> None:
    """Wait for Ray to restart a worker, as far as the user's settings let it, and restore it."""
    algorithm, recovery, last_words = ledger.algorithm(), _recovery_of(group), _last_words(group)
    recovery.deaths += 1
    cause = last_words[0] if last_words else _silent_death(algorithm)
    if recovery.deaths >= (_MOST_DEATHS_BY_EXCEPTION if last_words else _MOST_DEATHS):
        deaths, recovery.deaths = recovery.deaths, 0
        raise SamplingError(
            f"All workers have died {deaths} times in a row without returning a sample. {cause}"
        )
    _contain(ledger, "dead workers", f"All workers have died, so sampling waits for their restart. {cause}")

    deadline = time.monotonic() + (
        releases.setting(algorithm.config, "restore_timeout") or _SHORTEST_LONGER_WAIT
    )
    while True:
        releases.restore_workers(algorithm, group)
        if group.num_healthy_remote_workers():
            return
        if all(map(_is_gone, releases.actors_of(group))) or time.monotonic() > deadline:
            raise SamplingError(
                "All workers have died, and Ray has not restarted any: the fault-tolerance settings forbid "
                f"it, their restarts are used up or fail, or the cluster has no room for them. {cause}"
            )
        time.sleep(0.5)


def _contain(ledger: Ledger, topic: str, message: str) -> None:
    if ledger.options.strict:
        raise SamplingError(f"Stopped at an empty batch, since strict=True: {message}")
    ledger.judge.say_once(topic, message)


def _is_gone(actor: Any) -> bool:
    import ray

    return bool(ray._private.state.actors(actor._actor_id.hex())["State"] == "DEAD")


def _silent_death(algorithm: Any) -> str:
    rows = getattr(algorithm.config, "total_train_batch_size", algorithm.config["train_batch_size"])
    size = max((_bytes_in(space) for space, _ in releases.spaces(algorithm)), default=0) / 1e6
    return (
        "They raised no exception, so they were killed or crashed, most often for lack of memory. "
        f"One observation takes {size:.3g} MB, so a batch of {rows} takes {size * rows:,.0f} MB, and RLlib "
        "holds several copies.\nNext step: look for the kill in `dmesg` or the raylet's log. Lower "
        "train_batch_size and rollout_fragment_length, or use a smaller dtype or compress_observations."
    )


def _bytes_in(space: Any) -> int:
    from ray.rllib.utils.spaces.space_utils import flatten_space

    leaves = [leaf for leaf in flatten_space(space) if leaf.shape is not None and leaf.dtype is not None]
    return sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def _key(actor_id: Any) -> bytes:
    return b"safe_rllib last words " + bytes(actor_id.binary())


def _leave_last_words(wrapped: Original, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs in a worker. The cluster's key-value store outlives the exit that follows an exception."""
    import ray
    from ray.experimental import internal_kv

    function, *rest = args

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception:
            if ray.is_initialized():
                actor_id = ray._private.worker.global_worker.actor_id
                words = json.dumps([time.time(), traceback.format_exc(limit=-8)[-8000:]])
                internal_kv._internal_kv_put(_key(actor_id), words.encode())
            raise

    return wrapped(watched, *rest, **kwargs)


def _last_words(group: Any) -> List[str]:
    """What the workers have raised since sampling last worked."""
    from ray.experimental import internal_kv

    found = []
    for number, actor in enumerate(releases.actors_of(group), start=1):
        when, words = json.loads(internal_kv._internal_kv_get(_key(actor._actor_id)) or '[0, ""]')
        if when > _recovery_of(group).last_success:
            found.append(f"Worker {number} raised this:\n{words}")
    return found


SHIM = Shim(
    name="worker_recovery",
    summary="Samples again after dead or slow workers, and stops with their real cause if that persists.",
    targets=(  # Before Ray 2.2, a worker's error is raised on the driver, and nothing times out.
        Target(
            "ray.rllib.execution.rollout_ops:synchronous_parallel_sample", _sample, ("worker_set",), (2, 2)
        ),
        Target("ray.rllib.algorithms.algorithm:TrainIterCtx.should_stop", _between_steps, since=(2, 2)),
        Target("ray.rllib.utils.actor_manager:FaultAwareApply.apply", _leave_last_words, ("func",), (2, 2)),
    ),
)
