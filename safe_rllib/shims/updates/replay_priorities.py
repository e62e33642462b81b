"""Keeps a TD error that is not finite out of a prioritized replay buffer.

Symptom: an AssertionError in `update_priorities`, or a buffer that samples the same rows for ever.
Cause: a skipped update still reports its TD errors, and one NaN spoils every sum in the buffer's tree.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/utils/replay_buffers/prioritized_replay_buffer.py
"""

from typing import Any

import numpy as np

from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.updates._diagnosis import LARGEST_SQUARABLE


def usable(priorities: Any) -> Any:
    """`priorities`, with each bad one lowered to the batch's least; empty if none is good.

    A bad row must not keep its priority: new rows start at the highest, so it would spoil most batches.
    """
    values = np.asarray(priorities)
    good = np.abs(values) < np.float32(LARGEST_SQUARABLE)
    if good.all():
        return priorities
    return np.where(good, values, values[good].min()) if good.any() else values[:0]


def _update_rows(wrapped: Original, buffer: Any, args: Args, kwargs: Kwargs) -> None:
    priorities = usable(kwargs["priorities"])
    if len(priorities):
        wrapped(**{**kwargs, "priorities": priorities})


def _update_module_rows(wrapped: Original, buffer: Any, args: Args, kwargs: Kwargs) -> None:
    _update_rows(wrapped, buffer, args, kwargs)
    # This buffer forgets its last sample only in the call that we may have left out.
    buffer._module_to_last_sampled_indices[kwargs["module_id"]].clear()


_PATH = "ray.rllib.utils.replay_buffers.{}Buffer.update_priorities"

SHIM = Shim(
    name="replay_priorities",
    summary="Keeps a TD error that is not finite out of a prioritized replay buffer.",
    targets=(
        Target(_PATH.format("prioritized_replay_buffer:PrioritizedReplay"), _update_rows, ("priorities",)),
        Target(
            _PATH.format("prioritized_episode_replay_buffer:PrioritizedEpisodeReplay"),
            _update_rows,
            ("priorities",),
            since=(2, 10),
            before=(2, 31),
        ),
        Target(
            _PATH.format("prioritized_episode_buffer:PrioritizedEpisodeReplay"),
            _update_rows,
            ("priorities",),
            since=(2, 31),
        ),
        Target(
            _PATH.format("multi_agent_prioritized_episode_buffer:MultiAgentPrioritizedEpisodeReplay"),
            _update_module_rows,
            ("priorities", "module_id"),
            since=(2, 31),
        ),
    ),
)
