"""How `patch` finds a squeeze: the mean of each plane of an image that the model uses again."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hybridops._base.activations import is_gate
from hybridops._base.rules import Fork, Forked, Rule, Site
from hybridops._base.tensors import is_dense
from hybridops._dispatch import operators
from hybridops._ops.common import rules
from hybridops._ops.scale_shift.excitation import excite, squeeze

# In elements. For less, the host would lose more time than the GPU gains.
_LEAST = 1 << 18


class Squeezed(Fork):
    """Only the product with a gate has a use for its receipts."""

    def __init__(self, x: Tensor, receipts: list[Tensor]) -> None:
        super().__init__(x, x, x)
        self._receipts = receipts

    def excite(self, options: dict[str, Any]) -> Tensor | None:
        """The result of a `scale_shift` with these options, if its gradient can come this way."""
        x, gate, residual = self.x, options["scale"], options.get("residual")
        activation = options.get("activation")
        if options.keys() - {"scale", "residual", "activation"} or not is_gate(
            activation or "relu"
        ):
            return None
        if gate.shape != self._receipts[1].shape or operators.is_traced(gate, residual):
            return None
        if any(each.dtype != x.dtype for each in rules.present(gate, residual)):
            return None
        return excite(x, gate, residual, activation, *self._receipts)


def _squeezed(x: Tensor, site: Site, keeps_axes: bool) -> Forked | None:
    if site.is_spent or x.dim() != 4 or x.numel() < _LEAST or x.shape[2] * x.shape[3] == 1:
        return None
    if not (is_dense(x) and rules.is_covered(x)) or operators.is_traced(x):
        return None
    means, *receipts = squeeze(x)
    fork = Squeezed(x, receipts) if receipts else None
    return Forked("mean", means if keeps_axes else means.flatten(1), fork)


def _of_mean(x: Tensor, options: dict[str, Any], site: Site) -> Forked | None:
    axes: Any = options.get("dim")
    keeps_axes = options.get("keepdim", False)
    if type(axes) not in (tuple, list) or type(keeps_axes) is not bool or "dtype" in options:
        return None
    if not all(type(each) is int and -4 <= each < 4 for each in axes):
        return None
    return _squeezed(x, site, keeps_axes) if sorted(e % 4 for e in axes) == [2, 3] else None


def _of_pool(x: Tensor, options: Mapping[str, Any], site: Site) -> Forked | None:
    size: Any = options.get("output_size")
    sides = size if type(size) in (tuple, list) else (size, size)
    is_global = len(sides) == 2 and all(type(each) is int and each == 1 for each in sides)
    return _squeezed(x, site, keeps_axes=True) if is_global else None


RULES = (
    Rule("mean", (), ("dim", "keepdim", "dtype"), None, _of_mean, is_a_reason=False),
    Rule(
        "adaptive_avg_pool2d",
        (nn.AdaptiveAvgPool2d,),
        ("output_size",),
        lambda x, module, site: _of_pool(x, vars(module), site),
        _of_pool,
        is_a_reason=False,
    ),
)
