"""Refuses to build a TensorFlow model under Keras 3, and says how to get Keras 2 back.

Symptom: "Argument `learning_rate` should be float, or an instance of LearningRateSchedule, or a callable".
Cause: from 2.16, TensorFlow comes with Keras 3, whose optimizers and variables RLlib does not support.
Upstream: https://keras.io/getting_started/#tensorflow--keras-2-backwards-compatibility
"""

import shlex
import sys
from typing import Any

from safe_rllib.core import frameworks
from safe_rllib.core.errors import ModelError
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def _refuse(wrapped: Original, model: Any, args: Args, kwargs: Kwargs) -> None:
    version = frameworks.tensorflow().__version__
    major, minor = version.split(".")[:2]
    install = f"{shlex.quote(sys.executable)} -m pip install 'tf-keras=={major}.{minor}.*'"
    raise ModelError(
        f"RLlib's TensorFlow models need Keras 2, but TensorFlow {version} is using Keras 3.\n"
        f"Next step: on every node, run `{install}`, and `export TF_USE_LEGACY_KERAS=1` before Python or "
        "Ray starts. Or use framework='torch'."
    )


SHIM = Shim(
    name="keras_3",
    summary="Refuses to build a TensorFlow model under Keras 3, and says how to get Keras 2 back.",
    targets=(
        Target("ray.rllib.models.tf.tf_modelv2:TFModelV2.__init__", _refuse, needs="Keras 3"),
        Target(
            "ray.rllib.core.rl_module.tf.tf_rl_module:TfRLModule.__init__",
            _refuse,
            since=(2, 4),
            before=(2, 49),
            needs="Keras 3",
        ),
    ),
)
