"""The families of ops. The tuner, the command line, the benchmark and the tests all read this."""

import importlib

from hybridops._base.family import FAMILIES as FAMILIES

_NAMES = (
    *("norm", "sync_norm", "merge", "pool", "layout", "convolution", "weights", "unfold"),
    *("depthwise", "depthwise2d", "scale_shift", "upsample", "resample", "layer_norm"),
    *("causal", "decode", "last_tokens"),
    *("gemm", "reparameterize", "bernoulli", "entropy", "dropout", "pointwise"),
)

for _name in _NAMES:
    FAMILIES[_name] = importlib.import_module(f"hybridops._ops.{_name}.family").FAMILY

OPS = {name: builder for each in FAMILIES.values() for name, builder in each.ops.items()}
