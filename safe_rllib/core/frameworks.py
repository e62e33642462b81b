"""What RLlib has loaded of torch, TensorFlow and Keras. Asking imports nothing that RLlib would not."""

import functools
from typing import Any, List, Optional


@functools.lru_cache(maxsize=None)
def tensorflow() -> Any:
    from ray.rllib.utils.framework import try_import_tf

    return try_import_tf(error=True)[1]


def is_loaded(name: Optional[str]) -> bool:
    """`name` is "torch", "tensorflow", "Keras 2" or "Keras 3". `None` stands for RLlib alone."""
    from ray.rllib.utils.framework import try_import_tf, try_import_torch

    if name is None or name == "torch":
        return name is None or bool(try_import_torch()[0])
    return bool(try_import_tf()[1]) and name in ("tensorflow", "Keras 2" if keras_2_package() else "Keras 3")


def keras_2_package() -> str:
    """The package behind `tf.keras`, which has moved several times. Empty under Keras 3."""
    return str(tensorflow().keras.Model.__module__.rpartition(".engine.training")[0])


def listed(variables: Any) -> List[Any]:
    """`variables` is a property of Keras's models, but a method of RLlib's and of older optimizers."""
    return list(variables() if callable(variables) else variables)


def read(trainer: Any, variable: Any) -> Any:
    """The value of a TensorFlow variable of a policy or Learner, in graph or eager mode."""
    session = vars(trainer).get("_sess")
    return variable.numpy() if session is None else session.run(variable)


def write(trainer: Any, variable: Any, value: Any) -> None:
    session = vars(trainer).get("_sess")
    if session is None:
        variable.assign(value)
    else:
        load(session, variable, value)


def load(session: Any, variable: Any, value: Any) -> None:
    """Set a variable of a static graph, without adding an operation to it."""
    session.run(variable.initializer, {variable.initializer.inputs[1]: value})
