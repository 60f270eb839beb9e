"""SGLang imports its compiled kernels by name, and calls none of them for a small model on a plain CPU."""

import torch

# Its files for Qwen look these up as they are imported.
_OPERATORS = (
    "fused_gdn_gating_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "fused_sigmoid_mul_cpu",
)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_args, **_kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not available on this CPU")

    return missing


for _name in _OPERATORS:
    setattr(torch.ops.sgl_kernel, _name, __getattr__(_name))
