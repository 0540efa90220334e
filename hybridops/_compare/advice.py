"""Why one of torch's ops is not ours, and what the user can do about it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybridops._patch.report_text import PatchReport

_SEE_REPORT = "hybridops.patch_report tells where each graph ends."
# By a part of the op's name. The first that matches counts.
_REASONS = {
    ("attention",): "PyTorch's attention is fused already.",
    ("dropout", "masked_scale", "bernoulli"): "Its random numbers must stay PyTorch's.",
    ("copy_",): "It is a cast or a change of layout that no op of ours could take over.",
}
# The ops of ours that could have done the work of torch's.
_OURS = {
    "batch_norm": ("batch_norm", "instance_norm"),
    "group_norm": ("group_norm",),
    "layer_norm": ("layer_norm",),
    "rms_norm": ("rms_norm",),
    "upsample_nearest": ("upsample_nearest",),
}
_ARITHMETIC = {"add", "mul", "div", "sum", "relu", "clamp_min", "threshold", "silu", "gelu"}


def _precision_advice(weights: Sequence[Tensor], device: torch.device) -> str:
    is_wide = all(each.dtype == torch.float32 for each in weights)
    if is_wide and not torch.is_autocast_enabled(device.type):
        return f'Try torch.autocast("{device.type}", torch.bfloat16).'
    return ""


def explain(
    op: str, weights: Sequence[Tensor], device: torch.device, report: PatchReport
) -> tuple[str, str]:
    """The reason, and the advice, which may be empty."""
    ours = next((names for part, names in _OURS.items() if part in op), ())
    if site := next((e for e in report.sites if e.op in ours and not e.kernel), None):
        return f"At {site.name or 'the model'}, {site.reason}.", _SEE_REPORT
    if "depthwise" in op:
        return "Our depthwise kernels do not take its window, or its dimensions.", ""
    if "conv" in op:
        return "Dense convolutions stay on cuDNN.", _precision_advice(weights, device)
    if op.endswith("mm"):
        return "Matrix products stay on cuBLAS.", _precision_advice(weights, device)
    for parts, reason in _REASONS.items():
        if any(part in op for part in parts):
            return reason, ""
    if ours or op.removesuffix("_").removesuffix("_backward") in _ARITHMETIC:
        return "It lies outside the captured graphs, or autograd added it.", _SEE_REPORT
    return "hybridops has no kernel for it.", ""
