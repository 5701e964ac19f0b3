"""Policies for `jax.checkpoint` that keep the results of the layers' GEMMs."""

from jax import checkpoint_policies as policies

from ottava.jax.core.gemm import RESULT_NAME

__all__ = ["checkpoint_dots_and_te_gemms", "dots_and_te_gemms_with_no_batch_dims", "te_gemms_saveable"]

te_gemms_saveable = policies.save_only_these_names(RESULT_NAME)
checkpoint_dots_and_te_gemms = policies.save_from_both_policies(policies.checkpoint_dots, te_gemms_saveable)
dots_and_te_gemms_with_no_batch_dims = policies.save_from_both_policies(
    policies.dots_with_no_batch_dims_saveable, te_gemms_saveable
)
