"""Every use of torch's private API, but for that of its tracers, which `_graph` has."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, call
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._guards import TracingContext
from torch._library.effects import EffectType
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Module
from torch.nn.modules import module as hooks
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

_Function = TypeVar("_Function")
_C: Any = torch._C
_LIBRARY: Any = torch.library.Library("hybridops", "IMPL")

# Tensors

PLAIN_TENSORS = Tensor, nn.Parameter, FakeTensor, FunctionalTensor
version_of: Callable[[Tensor], int] = attrgetter("_version")
has_storage: Callable[[Tensor], bool] = _C._has_storage
share_memory: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
storage_of: Callable[[Tensor], int] = _C._storage_id  # the same for those that share memory
add_to_each: Callable[[list[Tensor], int], None] = torch._foreach_add_  # in one launch
copy_each: Callable[[Any, Any], Any] = torch._foreach_copy_
dropout_with: Any = torch._fused_dropout  # a share to keep, and a generator
on_real_tensors: Any = _disable_current_modes
# By the name of an op, one that takes lists of tensors.
FOR_EACH: dict[str, Callable[..., Sequence[Tensor]]] = {
    name: getattr(torch, f"_foreach_{name}")
    for name in ("add", "sub", "mul", "div", "sqrt", "rsqrt")
}


def is_fake(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, FakeTensor)


def unowned(x: Tensor) -> Tensor:
    """The same elements, which this tensor does not keep allocated."""
    memory = x.untyped_storage()
    alias = _C._construct_storage_from_data_pointer(memory.data_ptr(), x.device, memory.nbytes())
    return x.new_empty(0).set_(alias, x.storage_offset(), x.shape, x.stride())


def clone_each(tensors: list[Tensor]) -> Sequence[Tensor]:
    """For dense ones of one dtype and device. Many floats take few launches."""
    if len(tensors) > 2 and tensors[0].is_floating_point() and tensors[0].itemsize > 1:
        return FOR_EACH["mul"](tensors, 1)
    return [each.clone() for each in tensors]


def saved_unchecked(ctx: Any) -> list[Tensor | None]:
    """What an autograd Function has saved without hooks, even if it has changed since."""
    return [each.data for each in ctx._raw_saved_tensors]


def first_saved_later(ctx: Any) -> Callable[[], Tensor]:
    """It unpacks the first tensor that a Function has saved under hooks, even after backward."""
    first = ctx._raw_saved_tensors[0]
    return functools.partial(first.unpack_hook, first.data)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Autograd makes such zeros, with a null pointer."""
    return tensor._is_zerotensor()


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


# Modules

AnyBatchNorm = _BatchNorm
AnyInstanceNorm = _InstanceNorm
# These have no property that could hide a parameter.
_LAYERS = {nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.Linear} | {
    getattr(nn, f"{name}{rank}d")
    for name in ("BatchNorm", "InstanceNorm", "Conv", "ConvTranspose")
    for rank in (1, 2, 3)
}


def submodules(module: Module) -> dict[str, Any]:
    """Unlike `named_children`, this also has one that is None, or that comes twice."""
    return module._modules


def parameter(module: Module, name: str, *default: Any) -> Any:
    """The attribute, found sooner than by `Module.__getattr__` if it is a parameter or a buffer."""
    if type(module) in _LAYERS:
        if name in module._parameters:
            return module._parameters[name]
        if name in module._buffers:
            return module._buffers[name]
    return getattr(module, name, *default)


def stored(module: Module, name: str, default: Any) -> Any:
    """What the instance itself holds under this name. No code of its class runs."""
    for each in (module.__dict__, module._parameters, module._buffers, module._modules):
        if name in each:
            return each[name]
    return default


def has_global_hooks() -> bool:
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def is_observed(module: Module) -> bool:
    """Whether calling it does more than to call its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module.__dict__.get("_compiled_call_impl") is not None
        or "forward" in module.__dict__
        or has_global_hooks()
    )


def is_called_as_usual(module: Module) -> bool:
    return type(module)._call_impl is _USUAL_CALL and "_call_impl" not in module.__dict__


_USUAL_CALL: Any = Module._call_impl


def module_call_with(name: str) -> Callable[..., Any]:
    """Torch's call of a module, hooks and all, with the attribute of this name as `forward`."""
    names = (name if each == "forward" else each for each in _USUAL_CALL.__code__.co_names)
    return FunctionType(
        _USUAL_CALL.__code__.replace(co_names=tuple(names)), _USUAL_CALL.__globals__
    )


def set_module_call(descriptor: Any) -> None:
    """Where it gives a function for a module, that takes the place of the usual call."""
    Module._compiled_call_impl = descriptor


def convolution_of(kind: type) -> Any:
    """The method of (x, weight, bias) that a convolution's forward calls; for others, None."""
    return getattr(kind, "_conv_forward", None)


def check_rank(norm: Any, x: Tensor) -> None:
    norm._check_input_dim(x)


def unbatched_rank(norm: Any) -> int:
    """The dimensions of an InstanceNorm's input, if that is a single sample."""
    return int(norm._get_no_batch_dim())


def has_native_batch_norm(x: Tensor, *arguments: Any) -> bool:
    """Whether `batch_norm` with these arguments runs torch's own kernel, and not cuDNN's."""
    mean, var, weight, bias, training, _, eps = arguments
    if weight is None or bias is None:
        return True
    # The binding takes no None, and cuDNN trains with and without running statistics alike.
    running = (weight, weight) if mean is None else (mean, var)
    backend = _C._select_batch_norm_backend(x, weight, bias, *running, bool(training), eps)
    return bool(backend == _C._BatchNormBackend.Native)


# Autograd

running_backward: Callable[[], int] = _C._current_graph_task_id  # -1 outside of one
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
without_autocast = _C._DisableAutocast
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def picks_gradients() -> bool:
    """Whether the backward that is running gives those of chosen tensors, as `grad` does."""
    return not torch.autograd._is_checkpoint_valid()


def hooks_of(tensor: Tensor) -> dict[int, Any]:
    """Those on its gradient. Later ones come into the same table."""
    tensor.register_hook(torch.detach).remove()
    return cast("dict[int, Any]", tensor._backward_hooks)


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def checkpoint_hooks() -> Any:
    """That pair, if it is a checkpoint's."""
    hooks = saved_tensor_hooks()
    is_one = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return hooks if is_one else None


class Checkpoint(NamedTuple):
    """Objects that last as long as a checkpoint does, and as one of its recomputations."""

    state: Any
    recomputation: Any
    # The key of that recomputation in the state's tables.
    key: Any = None


def running_checkpoint() -> Checkpoint | None:
    """The innermost one that is not reentrant."""
    if not (hooks := checkpoint_hooks()):
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        return Checkpoint(cells["frame"].cell_contents, None)
    return Checkpoint(cells["target_frame_ref"].cell_contents(), pack, cells["gid"].cell_contents)


def ends_recomputation(saves: int) -> bool:
    """Whether a checkpoint will stop running its function again after so many more saves."""
    if (found := running_checkpoint()) is None or found.recomputation is None:
        return False
    state = found.state
    return bool(
        state.early_stop and state.recomp_counter[found.key] + saves >= len(state.weak_holders)
    )


def may_be_in_function() -> bool:
    """An autograd Function's forward switches off forward-mode gradients. So does inference."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_freed_saved(context: Any) -> bool:
    """Whether backward has been through an autograd Function for the last time."""
    try:
        _ = context._raw_saved_tensors
    except RuntimeError:
        return True
    return False


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


# Tracers, and torch's dispatcher

count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
dispatch_modes: Callable[[], Sequence[Any]] = _get_current_dispatch_mode_stack
without_dispatch_modes = _disable_current_modes


def constant(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# It is native, so Dynamo finds no frame of it to compile.
dynamo_callback: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback
# Unlike `torch.compiler.disable`, it imports Dynamo only at the first call.
without_dynamo = _disable_dynamo


def shorten_calls_without_gradients(op: Any, kernel: Callable[..., Any]) -> None:
    """Sends those on plain tensors straight to `kernel`, as a compiled graph makes them.

    The layer for autograd would double their host time. It also sets keys of the thread's, so the
    kernel's tape would not be found from outside the dispatcher.
    """

    def shortened(device: str) -> Callable[..., Any]:
        usual = torch.library.get_kernel(op, key := f"Autograd{device}")
        plain = _C.DispatchKeySet(getattr(_C.DispatchKey, device)).add(getattr(_C.DispatchKey, key))

        def call(keys: Any, *inputs: Any) -> Any:
            is_plain = keys == plain and not torch.is_grad_enabled()
            return kernel(*inputs) if is_plain else usual.call_boxed(keys, *inputs)

        return without_dynamo(call)

    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(op, shortened(device), f"Autograd{device}", with_keyset=True)


def offer_calls(op: Any, shortcut: Callable[[tuple[Any, ...]], Any]) -> None:
    """Only a call for which `shortcut(inputs)` gives None then goes to torch's dispatcher.

    The op's hash changes, so it must be new.
    """
    usual = op._op

    def call(*inputs: Any, **named: Any) -> Any:
        is_seen = named or _C._len_torch_function_stack() or is_profiling()
        found = None if is_seen else shortcut(inputs)
        return usual(*inputs, **named) if found is None else found

    # `without_dynamo` would cost time, and leave a note on each node of an exported program.
    hide_from_dynamo(call, with_callees=True)
    op._op = call


def hide_from_dynamo(function: Any, with_callees: bool) -> None:
    """Its frame hook then lets the function run as it is, at no cost."""
    frames = _C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if with_callees else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)


def is_dynamos(function: FunctionType) -> bool:
    """Whether `torch.compile` or `torch.compiler.disable` has made it."""
    return "_torchdynamo_orig_callable" in function.__dict__


def is_code_watched() -> bool:
    """Whether anything is on that could tell a module's code from a program that does its work."""
    modes = _C._len_torch_function_stack()
    return bool(
        count_dispatch_modes()
        or (modes and (modes > 1 or type(_C._get_function_stack_at(0)) is not DeviceContext))
        or is_jit_tracing()
        or in_func_transform()
        or in_forward_mode()
        or torch.is_anomaly_enabled()
        or has_global_hooks()
    )


def is_being_traced() -> bool:
    """By `torch.fx`, or by a compiler in this thread."""
    is_fx = Module.__call__.__code__.co_name == "module_call_wrapper"
    return is_fx or TracingContext.try_get() is not None


_LIBRARIES = _C._get_cudnn_enabled, _C._get_mkldnn_enabled
_ATTENTIONS = [
    getattr(_C, f"_get_{e}_sdp_enabled") for e in ("flash", "mem_efficient", "math", "cudnn")
]


def library_switches() -> tuple[Any, ...]:
    """The strides of a convolution's result depend on these."""
    return tuple(map(call, _LIBRARIES))


def attention_switches() -> tuple[Any, ...]:
    return *map(call, _ATTENTIONS), *_C._get_sdp_priority_order()


_KERNEL_SWITCHES = (
    torch.are_deterministic_algorithms_enabled,
    *(getattr(_C, f"_get_cudnn_{each}") for each in ("enabled", "benchmark", "deterministic")),
    *(functools.partial(_C._get_fp32_precision_getter, "cuda", op) for op in ("matmul", "conv")),
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
)


def mask_changes_attention(width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a mask gives attention with dropout another kernel, for heads of this width."""
    with without_dispatch_modes():
        x = torch.empty(2, 2, 64, width, dtype=dtype, device=device)
        masks = None, x.new_empty(2, 1, 64, 64)
        return len({torch._fused_sdp_choice(x, x, x, mask, 0.5) for mask in masks}) > 1


def kernel_switches() -> tuple[Any, ...]:
    """Those by which ATen's ops choose their kernels."""
    return tuple(map(call, _KERNEL_SWITCHES))


def is_jit_tracing() -> bool:
    return _C._get_tracing_state() is not None


is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled


def schema_of(op: Any) -> Any:
    return op._schema


def may_mutate(op: Any) -> bool:
    return not hasattr(op, "_schema") or bool(op._schema.is_mutable)


def forecast(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The result as fake tensors, and the fake arguments that gave it."""
    mode = FakeTensorMode(allow_fallback_kernels=False)
    fakes = tree_map(lambda x: mode.from_tensor(x) if isinstance(x, Tensor) else x, (args, kwargs))
    with mode:
        return function(*fakes[0], **fakes[1]), fakes


def keep_in_order(op: Any) -> None:
    """A compiler may then not reorder the calls of this custom op."""
    torch.library._register_effectful_op(op, EffectType.ORDERED)


class QuietMode(TorchDispatchMode):
    """A dispatch mode that other threads do not notice, and that does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        _C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            _C._pop_torch_dispatch_stack(None)


# Devices and ranks

address_of: Callable[[Any], int] = attrgetter("_cdata")  # of a generator in C++
spin: Callable[[int], None] = torch.cuda._sleep  # for so many cycles
# From torch's allocator, by size and stream. A build for the CPU has neither.
allocate_raw: Any = getattr(_C, "_cuda_cudaCachingAllocator_raw_alloc", None)
free_raw: Any = getattr(_C, "_cuda_cudaCachingAllocator_raw_delete", None)


@contextlib.contextmanager
def bypassing_pool(index: int, pool: Any) -> Iterator[None]:
    """Within a capture into this pool, tensors come from the stream's ordinary cache instead."""
    _C._cuda_endAllocateToPool(index, pool)
    try:
        yield
    finally:
        _C._cuda_beginAllocateCurrentStreamToPool(index, pool)
        _C._cuda_releasePool(index, pool)


def raw_stream(index: int) -> int:
    return int(_C._cuda_getCurrentRawStream(index))


_c10d: Any = getattr(torch.distributed, "distributed_c10d", None)
# Each process group's backends, as in "cpu:gloo,cuda:nccl". Torch only ever changes this in place.
_backends: dict[Any, str] = _c10d._world.pg_backend_config if _c10d else {}


def uses_nccl() -> bool:
    """Whether a process group of several ranks does. Each call of an op asks this."""
    return bool(_backends) and any(
        "nccl" in names and group.size() > 1 for group, names in tuple(_backends.items())
    )


def bucket_bytes_of_ddp() -> int | None:
    """If a model under DistributedDataParallel is being called, and gradients are on."""
    model: Any = nn.parallel.DistributedDataParallel._active_ddp_module
    return model.bucket_bytes_cap if model is not None and torch.is_grad_enabled() else None


def process_group(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)
