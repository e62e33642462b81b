"""Runs a config on the API stack that can carry it out, and writes each setting as that stack reads it.

Symptom: after an upgrade, `model`, `observation_filter`, `clip_rewards`, `lr_schedule`, `num_gpus` and some
callbacks have no effect. On an older Ray, `model_config` has none. Old-stack DQN fails with "argument of
type 'ABCMeta' is not iterable".
Cause: the default stack changed between Ray 2.38 and 2.40, and each stack ignores the other's settings.
Upstream: https://docs.ray.io/en/latest/rllib/new-api-stack-migration-guide.html
"""

import functools
import inspect
from typing import Any, Callable

from safe_rllib.core import callers, frameworks
from safe_rllib.core.errors import ConfigError
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.api import _renames, _replay, _spelling, _stacks
from safe_rllib.shims.api._spelling import say_once
from safe_rllib.shims.api._stacks import Needs, Settings

# With Learners on the old stack's workers, the old stack's other settings still hold.
_FAILS_WITH_LEARNERS = {
    "model['custom_model']",
    "`exploration_config`",
    "a policy with its own class or model",
}


def _validate(wrapped: Original, config: Any, args: Args, kwargs: Kwargs) -> Any:
    """A checkpoint's config stays as it is, since its weights were trained that way."""
    if not (config.in_evaluation or config._is_frozen or callers.is_inside("from_checkpoint")):
        _settle(config, Settings(vars(config), vars(type(config)())))
    return wrapped(*args, **kwargs)


def _settle(config: Any, settings: Settings) -> None:
    switches = _spelling.switches()
    has_both = any(name.method == "api_stack" for name in switches)
    is_on = [bool(settings.values[name.attribute]) for name in switches]
    is_free = not settings.values.get(_stacks.CHOICE) and is_on == [
        settings.defaults[n.attribute] for n in switches
    ]
    is_new, is_old = has_both and all(is_on), not any(is_on)
    old_needs, new_needs = _stacks.old_stack_needs(settings), _stacks.new_stack_needs(settings)
    reasons = [
        *old_needs,
        *["`model`"] * bool(settings.chosen_model() and not settings.chosen_model_config()),
    ]
    if not (is_new or is_old):
        reasons = [reason for reason in reasons if reason in _FAILS_WITH_LEARNERS]
        reasons += [
            f"`{name}`"
            for name in _renames.KEPT
            if name != "horizon" and _spelling.is_kept(name) and settings.chosen(name)
        ]

    if is_free and reasons and not new_needs and not is_old:
        say_once(f"Only the old API stack carries out {', '.join(reasons)}, so this config runs on it.")
        _switch(config, settings, to_new=False)
        is_new, is_old = False, True
    elif is_free and new_needs and not old_needs and is_old and has_both:
        say_once(f"Only the new API stack carries out {', '.join(new_needs)}, so this config runs on it.")
        _switch(config, settings, to_new=True)
        is_new, is_old = True, False

    if is_new:
        _refuse(old_needs, "new")
        _stacks.to_new_stack(settings)
    elif is_old:
        _for_old_stack(settings)
    _replay.move_warm_up(settings)
    settings.values["policy_mapping_fn"] = _taking_any_call(settings.values["policy_mapping_fn"], is_new)


def _for_old_stack(settings: Settings) -> None:
    _refuse(_stacks.new_stack_needs(settings), "old")
    _stacks.to_old_stack(settings)
    _replay.to_old_stack(settings)


def _switch(config: Any, settings: Settings, to_new: bool) -> None:
    """RLlib's own methods put the default exploration aside, or bring it back if none is set."""
    chosen = settings.chosen("exploration_config") or {}
    settings.values["exploration_config"] = settings.defaults["exploration_config"]
    for name in _spelling.switches():
        getattr(config, name.method)(**{name.keyword: to_new})
    default = settings.values["exploration_config"]
    is_same_type = chosen.get("type", default.get("type")) == default.get("type")
    settings.values["exploration_config"] = {**default, **chosen} if is_same_type else chosen


def _refuse(needs: Needs, stack: str) -> None:
    if needs:
        listed = "".join(f"\n- {what}: write {advice} in its place." for what, advice in needs.items())
        raise ConfigError(f"This config runs on the {stack} API stack, which would ignore:{listed}")


def _taking_any_call(mapping: Any, is_new: bool) -> Any:
    """The old stack passes a policy mapping the episode and the worker, and the new one only the episode."""
    if not inspect.isfunction(mapping) or str(mapping.__module__).startswith("ray."):
        return mapping
    signature = inspect.signature(mapping)
    if _can(signature.bind, 0, 0, **({} if is_new else {"worker": 0})):
        return mapping
    takes_episode = _can(signature.bind_partial, 0, 0)
    takes_worker = _can(signature.bind_partial, 0, worker=0)

    def policy_mapping_fn(agent_id: Any, episode: Any = None, worker: Any = None, **_: Any) -> Any:
        """Pickled by value, so it must refer to nothing in this library."""
        return mapping(agent_id, *[episode] * takes_episode, **({"worker": worker} if takes_worker else {}))

    return policy_mapping_fn


def _can(bind: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _build_from_dict(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    """Ray 2.0 and 2.1 have one stack, and refuse keys that they do not know."""
    config, defaults = kwargs["config"] or {}, algorithm.get_default_config()
    settings = Settings(dict(config) if isinstance(config, dict) else config.to_dict(), defaults)
    _for_old_stack(settings)
    _replay.move_warm_up(settings)
    values = {
        key: value for key, value in settings.values.items() if key in defaults or key not in _renames.KEPT
    }
    if values.get("rollout_fragment_length") == "auto":
        del values["rollout_fragment_length"]
    if (values.get("multiagent") or {}).get("policy_mapping_fn"):
        mapping = _taking_any_call(values["multiagent"]["policy_mapping_fn"], is_new=False)
        values["multiagent"] = {**values["multiagent"], "policy_mapping_fn": mapping}
    if values.get("framework", "tf") == defaults["framework"] == "tf" and not frameworks.is_loaded(
        "tensorflow"
    ):
        say_once("This Ray's default framework is TensorFlow, which is not installed, so torch is used.")
        values["framework"] = "torch"
    wrapped(*args, **{**kwargs, "config": values})


class _BufferClass(functools.partial):  # type: ignore[type-arg]
    def __contains__(self, word: str) -> bool:
        return word in self.func.__name__


def _create_buffer(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    """RLlib looks for a word in the buffer's type, which it has itself turned from a name into a class."""
    buffer = kwargs["config"].get("replay_buffer_config") or {}
    if not isinstance(buffer.get("type"), type):
        return wrapped(*args, **kwargs)
    return wrapped({"replay_buffer_config": {**buffer, "type": _BufferClass(buffer["type"])}})


_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"

SHIM = Shim(
    name="api_stack",
    summary="Picks the API stack that a config needs, and writes each setting as that stack reads it.",
    corrects=True,
    targets=(
        Target(f"{_ALGORITHM}.__init__", _build_from_dict, ("config",), before=(2, 2)),
        Target("ray.rllib.algorithms.algorithm_config:AlgorithmConfig.validate", _validate, since=(2, 2)),
        Target(
            f"{_ALGORITHM}._create_local_replay_buffer_if_necessary", _create_buffer, ("config",), (2, 43)
        ),
    ),
)
