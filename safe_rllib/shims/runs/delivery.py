"""Brings the shims and their options to every process of a run.

Symptom: a patch made on the driver does nothing in workers, Learners and Tune trials, with no error.
Cause: each is a fresh process. All of them unpickle the config, so the carrier rides in that.
A Tune trial need not have an RLlib config at all, so trials are reached through Tune's own records.
"""

import copy
from typing import Any

from safe_rllib.core import carrier, options, remote
from safe_rllib.core.carrier import CallOnLoad
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def _stamp_config(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    config = copy.copy(kwargs["config"]) or {}  # The defaults of today must not stick to the user's config.
    chosen = {**options.defaults, **carrier.read(config)}
    carrier.write(config, chosen)
    # Install as every other process will: the configs seen here so far may all have disabled a shim.
    carrier.entry_point("receive")(carrier.encode(chosen))
    wrapped(*args, **{**kwargs, "config": config})


def _keep_carrier(wrapped: Original, config: Any, args: Args, kwargs: Kwargs) -> Any:
    """For the methods that replace the dict which holds the carrier."""
    if not carrier.is_in(config):
        return wrapped(*args, **kwargs)
    chosen = carrier.read(config)
    changed = wrapped(*args, **kwargs)
    if changed is not None:
        carrier.write(changed, {**chosen, **carrier.read(changed)})
    return changed


def _reach_trial(wrapped: Original, trial_info: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    import_ours, text = remote.importer(), carrier.encode(options.defaults)
    # Sent to the trial's actor, which must have the library.
    trial_info._safe_rllib = CallOnLoad(lambda: import_ours("safe_rllib.api").inherit(text))
    # Saved with the experiment and loaded by `Tuner.restore`, which need not have it.
    kwargs["trial"]._safe_rllib = CallOnLoad(carrier.entry_point("inherit"), text)


_CONFIG = "ray.rllib.algorithms.algorithm_config:AlgorithmConfig"

SHIM = Shim(
    name="delivery",
    summary="Brings the shims and options to workers, Learners, Tune trials and restored algorithms.",
    required=True,
    targets=(
        Target("ray.rllib.algorithms.algorithm:Algorithm.__init__", _stamp_config, ("config",)),
        Target(f"{_CONFIG}.python_environment", _keep_carrier),
        Target(f"{_CONFIG}.update_from_dict", _keep_carrier, since=(2, 2)),
        Target(f"{_CONFIG}.get_evaluation_config_object", _keep_carrier, since=(2, 2)),
        Target("ray.tune.experiment.trial:_TrialInfo.__init__", _reach_trial, ("trial",)),
    ),
)
