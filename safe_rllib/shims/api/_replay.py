"""Gives the old stack's DQN and SAC the replay buffer that they need, in the form that this release takes."""

from typing import Any, Dict

from safe_rllib.core import releases
from safe_rllib.shims.api._spelling import is_stub
from safe_rllib.shims.api._stacks import Settings

_NAME = "replay_buffer_config"
_WARM_UP = "num_steps_sampled_before_learning_starts"
_WARM_UP_IS_IN_BUFFER = {(2, 0): True, (2, 1): False}
_OLD_KEYS = {"alpha": "prioritized_replay_alpha", "beta": "prioritized_replay_beta"}
_OLD_DEFAULTS = {
    "prioritized_replay_alpha": 0.6,
    "prioritized_replay_beta": 0.4,
    "prioritized_replay_eps": 1e-6,
    "replay_sequence_length": 1,
    "worker_side_prioritization": False,
}


def to_old_stack(settings: Settings) -> None:
    given, default = settings.values.get(_NAME) or {}, settings.defaults.get(_NAME) or {}
    kind = given.get("type", default.get("type"))
    if "Episode" not in f"{kind}{default.get('type')}":
        return
    buffer: Dict[str, Any] = {"capacity": default["capacity"], **_OLD_DEFAULTS}
    buffer.update({key: value for key, value in given.items() if key not in _OLD_KEYS})
    buffer.update(
        {
            old: given[new]
            for new, old in _OLD_KEYS.items()
            if given.get(new) != default.get(new) and new in given
        }
    )
    if "Episode" in str(kind):
        buffer["type"] = f"MultiAgent{'Prioritized' * ('Prioritized' in str(kind))}ReplayBuffer"
    settings.values[_NAME] = buffer


def move_warm_up(settings: Settings) -> None:
    buffer = dict(settings.values.get(_NAME) or {})
    if releases.current(_WARM_UP_IS_IN_BUFFER):
        if _WARM_UP in settings.values:
            settings.merge(_WARM_UP, _NAME, {"learning_starts": settings.values.pop(_WARM_UP)})
    elif not is_stub(buffer.get("learning_starts", -1)):
        settings.move(f"{_NAME}['learning_starts']", _WARM_UP, buffer.pop("learning_starts"))
        settings.values[_NAME] = buffer
