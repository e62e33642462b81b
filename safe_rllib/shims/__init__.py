"""Every shim, in the order in which they are applied."""

from safe_rllib.shims.runs import delivery, supervision
from safe_rllib.shims.updates import (
    distribution_checks,
    kl_coeff,
    replay_priorities,
    stats_merge,
    tf_eager_gradients,
    tf_graph_gradients,
    tf_learner_gradients,
    torch_learner_gradients,
    torch_policy_gradients,
)

SHIMS = (
    supervision.SHIM,
    delivery.SHIM,
    stats_merge.SHIM,
    torch_policy_gradients.SHIM,
    torch_learner_gradients.SHIM,
    distribution_checks.SHIM,
    tf_graph_gradients.SHIM,
    tf_eager_gradients.SHIM,
    tf_learner_gradients.SHIM,
    kl_coeff.SHIM,
    replay_priorities.SHIM,
)
