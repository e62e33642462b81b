"""Recognises stock RLlib's error messages in a log file."""

import re
from typing import NamedTuple

from safe_rllib.doctor.report import Problem, Report


class Known(NamedTuple):
    pattern: str
    cause: str
    cure: str  # What `safe_config()` does.


KNOWN = (
    Known(
        r"Could not find key '\w+' in some input_trees",
        "Minibatches reported different statistics, mostly after a NaN gradient.",
        "merges each statistic over the minibatches that have it",
    ),
    Known(
        r"Expected parameter (loc|logits|probs|scale)|normal expects all elements of std",
        "The weights are NaN or have diverged, after a bad gradient or env value.",
        "skips the bad update, or stops with its cause",
    ),
    Known(
        r"is non-finite, so it cannot be clipped|contain nan/inf values",
        "A gradient was NaN or infinite.",
        "skips that update",
    ),
    Known(r"assert priority > 0", "A TD error was NaN.", "keeps it out of the replay buffer"),
    Known(
        r"KeyError: 'obs'|No samples returned from remote workers",
        "The batch was empty, because the workers were dead or slow.",
        "restores them or waits, and otherwise stops with their cause of death",
    ),
    Known(r"The learner thread died", "An update raised in the learner thread.", "stops with that error"),
    Known(
        r"cannot reshape tensor of 0 elements",
        "The minibatch is shorter than max_seq_len.",
        "fails the build with a size that works",
    ),
    Known(
        r"Detected a variable being created during an eager forward pass",
        "A layer builds on its first call, or is made anew in each.",
        "builds the first kind, and names the line of the second",
    ),
    Known(
        r"No gradient defined for operation 'IteratorGetNext'|you should specify the .?steps.? argument",
        "A model calls Keras's predict().",
        "makes that a differentiable call",
    ),
    Known(
        r"'(Symbolic)?Tensor' object has no attribute 'numpy'",
        "A model treats a graph tensor as an array.",
        "names the line",
    ),
    Known(
        r"should be float, or an instance of LearningRateSchedule",
        "RLlib's TensorFlow code needs Keras 2.",
        "stops with the command that brings it back",
    ),
    Known(
        r"did not include the specified metric",
        "No episode had ended, or this Ray has renamed the metric.",
        "keeps the common keys in every result, under both names",
    ),
    Known(
        r"gymnasium-style API|not enough values to unpack \(expected 5|unexpected keyword argument 'seed'",
        "The env has gym's API, and this Ray needs gymnasium's.",
        "adapts the env",
    ),
    Known(
        r"`(rollouts|exploration)` has been deprecated|keyword argument 'sgd_minibatch_size'"
        r"|has no attribute 'env_runners'|No module named 'ray\.rllib\.agents'",
        "The script was written for another release.",
        "translates its settings and imports",
    ),
    Known(
        r"No default encoder config for obs space",
        "The new API stack has no network for these observations.",
        "flattens them",
    ),
    Known(
        r"did NOT receive (any reward|a last)",
        "A multi-agent env leaves out what the old API stack filled in.",
        "fills it in",
    ),
    Known(
        r"EnvRunner' object has no attribute 'get_policy'",
        "The new API stack has no policies.",
        "makes compute_single_action() work there, but not get_policy()",
    ),
    Known(
        r"argument of type 'ABCMeta' is not iterable",
        "This Ray cannot build the old API stack's replay buffer.",
        "builds it",
    ),
    Known(
        r"beta1 as a Tensor is not supported",
        "A restore turned the optimizer's hyperparameters into tensors.",
        "restores them with their types",
    ),
    Known(
        r"pickle data was truncated|EOFError: Ran out of input",
        "A save was stopped half-way.",
        "keeps the previous checkpoint in such a case, but cannot mend this one",
    ),
    Known(r"URI has empty scheme", "A checkpoint's path is relative.", "accepts relative paths"),
)


def examine(path: str) -> Report:
    """Each known message is reported once, at its first line."""
    unseen = {re.compile(known.pattern): known for known in KNOWN}
    problems, number = [], 0
    with open(path, errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            for match in filter(None, [pattern.search(line) for pattern in unseen]):
                known = unseen.pop(match.re)
                what = f'Line {number} has "{match[0]}". {known.cause}'
                problems.append(Problem(what, f"safe_config() {known.cure}."))
    return Report({"log": {"file": path, "lines": str(number)}}, problems)
