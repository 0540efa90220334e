"""A product with one row, as decoding has them, becomes an expression.

y = mm(row, t(w))    ->    y = sum(row * w, -1)
"""

import torch

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, value
from hybridops._base.patterns import Call, Found, Pattern
from hybridops._ops.common.patterns import is_readable
from hybridops._ops.gemm.patterns import replace

# Fewer results would not fill the GPU.
_FEWEST_RESULTS = 256


def _is_by_one_row(found: Found) -> bool:
    """Such a product only reads its weight, and an expression can end it with what follows."""
    if found.root.kwargs or found.root.meta.get("is_backward"):
        return False
    *_, row, weight = given = [*map(value, found.root.args)]
    if not (is_readable(*given) and sizes.are_fixed(*row.shape, *weight.shape, *weight.stride())):
        return False
    return bool(len(row) == 1 == weight.stride(0) and weight.shape[1] >= _FEWEST_RESULTS)


def _as_a_sum(found: Found) -> None:
    mm = found.root
    *bias, row, weight = mm.args
    terms = insert(mm, aten.mul.Tensor, insert(mm, aten.t.default, weight), row)
    y = insert(mm, aten.sum.dim_IntList, terms, [1], dtype=torch.float32)
    y.meta["is_product"] = True
    y = insert(mm, aten.view.default, y, [*value(mm).shape])
    y = insert(mm, aten.add.Tensor, y, *bias) if bias else y
    replace(mm, insert(mm, graphs.cast, y, value(mm).dtype))


PATTERNS = (Pattern("one row", Call(("mm", "addmm")), _is_by_one_row, _as_a_sum, stage=0),)
