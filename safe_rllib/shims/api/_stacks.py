"""The settings that only one API stack carries out, and how each is written for the other."""

import inspect
from typing import Any, Callable, Dict, Iterator, List, Mapping, MutableMapping, Tuple

from safe_rllib.shims.api import _spelling

CHOICE = "_safe_rllib_chose_stack"

# The names that a config may keep these under.
_MODEL_CONFIG = ("_model_config", "_model_config_dict", "model_config")
_BATCH_PER_LEARNER = ("_train_batch_size_per_learner", "train_batch_size_per_learner")
_GPUS_PER_LEARNER = ("num_gpus_per_learner", "num_gpus_per_learner_worker")
_LEARNERS = ("num_learners", "num_learner_workers")

# Keys of the old stack's `model` that the new stack's `model_config` has too.
_MODEL_KEYS = {
    **{key: key for key in ("fcnet_hiddens", "fcnet_activation", "conv_filters", "conv_activation")},
    **{key: key for key in ("use_lstm", "max_seq_len", "lstm_cell_size", "vf_share_layers", "free_log_std")},
    **{key: key for key in ("lstm_use_prev_action", "lstm_use_prev_reward", "log_std_clip_param")},
    "post_fcnet_hiddens": "head_fcnet_hiddens",
    "post_fcnet_activation": "head_fcnet_activation",
}
_OLD_NETWORKS = ("hiddens", "q_model_config", "policy_model_config")
_SAC_RATES = {
    "actor_lr": "actor_learning_rate",
    "critic_lr": "critic_learning_rate",
    "alpha_lr": "entropy_learning_rate",
}
_SCHEDULES = {"lr": "lr_schedule", "entropy_coeff": "entropy_coeff_schedule"}

# For each, what to write in its place on the other stack.
_OLD_ONLY = {
    "observation_filter": "env_runners(env_to_module_connector=lambda *_: MeanStdFilter())",
    "clip_rewards": "a ClipReward wrapper around the env",
    "exploration_config": "DQN's `epsilon`, or the RLModule's forward_exploration()",
    "observation_fn": "an env_to_module_connector",
    "optimization": "training(actor_lr=..., critic_lr=..., alpha_lr=...)",
    "opt_type": "a Learner with its own configure_optimizers_for_module()",
}
_NEW_ONLY = {
    "_env_to_module_connector": "an env wrapper, or observation_filter",
    "_module_to_env_connector": "an env wrapper",
    "_learner_connector": "the callback on_postprocess_trajectory",
    "_rl_module_spec": "training(model={'custom_model': ...})",
    "_learner_class": "a Policy class with its own loss()",
}
_OLD_CALLBACKS = (
    "on_postprocess_trajectory",
    "on_learn_on_batch",
    "on_sub_environment_created",
    "on_create_policy",
)
_OLD_EPISODE_NAMES = {"custom_metrics", "user_data", "hist_data", "last_info_for", "last_observation_for"}

Needs = Dict[str, str]


def note_choice(config: Any) -> None:
    """A stack that was chosen cannot be told from the default one by its switches."""
    if len(_spelling.switches()) > 1 and _spelling.switches()[0].method == "api_stack":
        vars(config)[CHOICE] = True


class Settings:
    """A config's values, seen against its algorithm's defaults."""

    def __init__(self, values: MutableMapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.values, self.defaults = values, defaults

    def chosen(self, *names: str) -> Any:
        """The value under whichever of `names` differs from its default, or `None`."""
        differing = (name for name in names if self.values.get(name, None) != self.defaults.get(name))
        return next((self.values.get(name) for name in differing), None)

    def chosen_model(self) -> Dict[str, Any]:
        defaults, model = self.defaults["model"], self.values.get("model") or {}
        return {key: value for key, value in model.items() if key[0] != "_" and value != defaults.get(key)}

    def chosen_model_config(self) -> Dict[str, Any]:
        chosen = self.chosen(*_MODEL_CONFIG) or {}
        if isinstance(chosen, dict):
            return chosen
        defaults = vars(type(chosen)())  # It is a `DefaultModelConfig`.
        return {key: value for key, value in vars(chosen).items() if value != defaults.get(key)}

    def move(self, given: str, name: str, value: Any) -> None:
        if self.values.get(name) != value:
            _spelling.say_once(f"On this API stack, `{given}` is `{name}`. It has been translated.")
        self.values[name] = value

    def merge(self, given: str, name: str, entries: Mapping[str, Any]) -> None:
        self.move(given, name, {**(self.values.get(name) or self.defaults.get(name) or {}), **entries})


def old_stack_needs(settings: Settings) -> Needs:
    needs = {f"`{name}`": advice for name, advice in _OLD_ONLY.items() if settings.chosen(name)}
    unknown = [f"model[{key!r}]" for key in settings.chosen_model().keys() - _MODEL_KEYS.keys()]
    unknown += [f"`{name}`" for name in _OLD_NETWORKS if settings.chosen(name)]
    if not settings.chosen_model_config():  # Or else the script gives each stack its own.
        needs.update(dict.fromkeys(unknown, "rl_module(model_config=...), or an RLModule of your own"))
    if settings.values["framework_str"] != "torch":
        needs["TensorFlow"] = "framework('torch')"
    if (settings.chosen("num_gpus") or 0) > 1 and not settings.chosen(*_GPUS_PER_LEARNER):
        needs["`num_gpus`"] = "learners(num_learners=..., num_gpus_per_learner=1)"
    buffer = settings.chosen("replay_buffer_config") or {}
    if buffer and ("Episode" not in str(buffer.get("type")) or any("prioritized_" in key for key in buffer)):
        needs["`replay_buffer_config`"] = "an EpisodeReplayBuffer, with the keys alpha and beta"
    policies = settings.values["policies"]
    for policy in policies.values() if isinstance(policies, dict) else ():
        own: Any = vars(policy) if hasattr(policy, "policy_class") else policy
        policy_class, overrides = (own["policy_class"], own["config"]) if isinstance(own, dict) else own[::3]
        if policy_class or (isinstance(overrides, dict) and "model" in overrides):
            needs["a policy with its own class or model"] = "a MultiRLModuleSpec"
    for name in _old_callbacks(settings.values["callbacks_class"]):
        needs[f"the callback {name}"] = "RLlibCallback's methods, which get an EnvRunner and a MetricsLogger"
    return needs


def new_stack_needs(settings: Settings) -> Needs:
    needs = {f"`{name[1:]}`": advice for name, advice in _NEW_ONLY.items() if settings.chosen(name)}
    if not settings.chosen_model():  # Or else the script gives each stack its own.
        for key in settings.chosen_model_config().keys() - {
            *_MODEL_KEYS.values(),
            *settings.defaults["model"],
        }:
            needs[f"model_config[{key!r}]"] = "training(model={'custom_model': ...})"
    if (settings.chosen(*_LEARNERS) or 0) > 1:
        needs["`num_learners`"] = "resources(num_gpus=...)"
    epsilon = settings.chosen("epsilon")
    if isinstance(epsilon, list) and len(epsilon) != 2:
        needs["an `epsilon` of this shape"] = "env_runners(exploration_config={'epsilon_schedule': ...})"
    return needs


def to_old_stack(settings: Settings) -> None:
    old_keys = {new: old for old, new in _MODEL_KEYS.items()}
    model = {old_keys.get(key, key): value for key, value in settings.chosen_model_config().items()}
    if model and not settings.chosen_model():
        settings.merge("model_config", "model", model)
    for names, name in ((_BATCH_PER_LEARNER, "train_batch_size"), (_GPUS_PER_LEARNER, "num_gpus")):
        if settings.chosen(*names) and settings.chosen(name) is None:
            settings.move(names[0].lstrip("_"), name, settings.chosen(*names))
    for name, schedule in _SCHEDULES.items():
        if isinstance(settings.values.get(name), list):
            settings.move(name, schedule, settings.values[name])
            settings.values[name] = settings.values[name][0][1]
    for new, old in _SAC_RATES.items():
        if settings.chosen(new):
            settings.merge(new, "optimization", {old: settings.chosen(new)})
    epsilon = settings.chosen("epsilon")
    if epsilon is not None and "double_q" in settings.defaults:
        (_, first), (steps, last) = epsilon if isinstance(epsilon, list) else [(1, epsilon)] * 2
        entries = {"initial_epsilon": first, "final_epsilon": last, "epsilon_timesteps": steps}
        settings.merge("epsilon", "exploration_config", entries)


def to_new_stack(settings: Settings) -> None:
    model = {_MODEL_KEYS[key]: value for key, value in settings.chosen_model().items()}
    if model and not settings.chosen_model_config():
        settings.merge("model", _own(settings, _MODEL_CONFIG), model)
    for name, schedule in _SCHEDULES.items():
        if settings.chosen(schedule):
            settings.move(schedule, name, settings.values[schedule])
            settings.values[schedule] = None
    if settings.chosen("num_gpus") and not settings.chosen(*_GPUS_PER_LEARNER):
        settings.move("num_gpus", _own(settings, _GPUS_PER_LEARNER), settings.values["num_gpus"])
    per_learner = _own(settings, _BATCH_PER_LEARNER)
    # Where this has a default, as in SAC, it overrules `train_batch_size`.
    if (
        settings.defaults[per_learner]
        and settings.chosen("train_batch_size")
        and not settings.chosen(per_learner)
    ):
        learners = settings.values[_own(settings, _LEARNERS)] or 1
        settings.move("train_batch_size", per_learner, settings.values["train_batch_size"] // learners)


def _own(settings: Settings, names: Tuple[str, ...]) -> str:
    return next(name for name in names if name in settings.defaults)


def _old_callbacks(classes: Any) -> Iterator[str]:
    """The user's methods that the new stack would never call, or would call with other objects."""
    listed: List[Any] = list(classes) if isinstance(classes, (list, tuple)) else [classes]
    for kind in (base for each in listed for base in getattr(each, "__mro__", ())):
        own = {} if kind.__module__.startswith("ray.rllib.algorithms") else vars(kind)
        for name, method in own.items():
            if kind.__name__ != "RLlibCallback" and name.startswith("on_") and _is_old(name, method):
                yield name


def _is_old(name: str, method: Callable[..., Any]) -> bool:
    if name in _OLD_CALLBACKS or not inspect.isfunction(method):
        return name in _OLD_CALLBACKS
    parameters = inspect.signature(method).parameters
    if not name.startswith(("on_episode", "on_sample")) or "env_runner" in parameters:
        return False
    needs_worker = any(p.name in ("worker", "base_env") and p.default is p.empty for p in parameters.values())
    return needs_worker or not _OLD_EPISODE_NAMES.isdisjoint(method.__code__.co_names)
