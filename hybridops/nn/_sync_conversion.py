"""What `nn.SyncBatchNorm.convert_sync_batchnorm` does."""

import inspect
from typing import Any

from torch.nn import Module

from hybridops._runtime.torch_private import AnyBatchNorm, submodules


def _check(name: str, norm: Module) -> None:
    forward = inspect.unwrap(type(norm).forward)
    if forward.__module__ not in (AnyBatchNorm.__module__, "hybridops.nn") or submodules(norm):
        raise TypeError(
            f"{name or 'the module'} is a {type(norm).__name__} with a forward or submodules of "
            "its own, which a SyncBatchNorm would drop"
        )


def _replacement(kind: Any, norm: Any, process_group: Any) -> Module:
    options = norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats
    activation = getattr(norm, "activation", None)
    fresh: Module = kind(*options, process_group, device="meta", activation=activation)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(fresh, name, getattr(norm, name))
    return fresh.train(norm.training)


def convert(kind: type[Module], model: Module, process_group: Any) -> Module:
    """If any norm is refused, none is replaced."""
    norms = {name: each for name, each in model.named_modules() if isinstance(each, AnyBatchNorm)}
    for name, norm in norms.items():
        _check(name, norm)
    fresh = {id(each): _replacement(kind, each, process_group) for each in norms.values()}
    for owner in list(model.modules()):
        submodules(owner).update(
            {n: fresh[id(m)] for n, m in submodules(owner).items() if id(m) in fresh}
        )
    return fresh.get(id(model), model)
