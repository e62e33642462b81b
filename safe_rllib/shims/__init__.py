"""Every shim: each public module in the folders here declares one, as `SHIM`."""

import importlib
import pkgutil

# Where several shims wrap one function, a later one here wraps an earlier one. The others come last.
ORDER = (
    *("supervision", "delivery"),
    *("tf_total_loss", "torch_learner_gradients", "tf_learner_gradients", "rewind"),
    *("env_values", "worker_recovery", "empty_batches", "learner_threads", "batch_settings"),
    *("result_keys", "episode_metrics"),
    *("late_layers", "tensor_misuse", "tf_untrained", "torch_untrained"),
    *("exact_restore", "atomic_saves", "damaged_checkpoints", "value_targets", "evaluation_filters"),
    *("env_api", "observation_copies", "agent_steps", "flat_observations", "api_stack", "config_names"),
    *("policy_actions", "module_actions", "checkpoint_work"),
)

MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(__path__, f"{__name__}.")
    if not (found.ispkg or "._" in found.name)
]

SHIMS = sorted(
    (module.SHIM for module in MODULES),
    key=lambda shim: ORDER.index(shim.name) if shim.name in ORDER else len(ORDER),
)
