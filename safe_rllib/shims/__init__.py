"""Every shim, in the order in which they are applied."""

from safe_rllib.shims.models import (
    keras_3,
    keras_predict,
    late_layers,
    tensor_misuse,
    tf_untrained,
    torch_untrained,
)
from safe_rllib.shims.runs import delivery, supervision
from safe_rllib.shims.sampling import (
    batch_settings,
    empty_batches,
    env_values,
    episode_metrics,
    learner_threads,
    pbt_ranking,
    short_batches,
    worker_recovery,
    worker_startup,
)
from safe_rllib.shims.speed import eval_mode, metric_names, tf_inputs
from safe_rllib.shims.updates import (
    distribution_checks,
    kl_coeff,
    replay_priorities,
    rewind,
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
    rewind.SHIM,
    env_values.SHIM,
    worker_recovery.SHIM,
    worker_startup.SHIM,
    empty_batches.SHIM,
    learner_threads.SHIM,
    batch_settings.SHIM,
    short_batches.SHIM,
    episode_metrics.SHIM,
    pbt_ranking.SHIM,
    keras_predict.SHIM,
    late_layers.SHIM,
    tensor_misuse.SHIM,
    keras_3.SHIM,
    tf_untrained.SHIM,
    torch_untrained.SHIM,
    tf_inputs.SHIM,
    eval_mode.SHIM,
    metric_names.SHIM,
)
