"""The errors that the library raises. Each holds only its message, so it survives pickling."""


class SafeRLlibError(Exception):
    """Base class of every error that the library raises."""


class OptionError(SafeRLlibError, ValueError):
    """`safe_config()` was given something that it cannot use."""


class InstallError(SafeRLlibError):
    """A guard cannot be put in place, so the run would be unprotected."""


class TrainingError(SafeRLlibError):
    """A fault in training persists, or happened under `strict=True`."""


class StallError(TrainingError):
    """Most of a policy's updates are being skipped."""


class SamplingError(SafeRLlibError):
    """The workers or their envs cannot supply data to train on."""


class ConfigError(SafeRLlibError, ValueError):
    """The algorithm's settings cannot work."""


class EnvError(SafeRLlibError, ValueError):
    """An env or one of its spaces cannot be given the form that this Ray needs."""


class RemovedError(SafeRLlibError, ImportError):
    """An import names an algorithm that this Ray no longer has."""


class CheckpointError(SafeRLlibError):
    """A checkpoint is damaged, or could not be written whole."""


class ModelError(SafeRLlibError):
    """A model cannot be built, trained or saved as it is written."""


class ActionError(TrainingError, ValueError):
    """A policy's outputs give no valid action. It is a `ValueError`, like the error that it explains."""

    ADVICE = (
        "Likely cause: weights that are NaN or have diverged, or observations of huge scale.\n"
        "Next step: restore an earlier checkpoint and lower the learning rate (lr), "
        "or rescale the observations with a MeanStdFilter."
    )
