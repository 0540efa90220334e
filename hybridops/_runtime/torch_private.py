"""Every use of torch's private API, so that a new torch can break only this file."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, call
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._library.effects import EffectType
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Module
from torch.nn.modules import module as hooks
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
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


def is_lazy_zero(tensor: Tensor) -> bool:
    """Autograd makes such zeros, with a null pointer."""
    return tensor._is_zerotensor()


def is_gradient_watched(tensor: Tensor) -> bool:
    return bool(tensor.retains_grad or tensor._backward_hooks)


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_other_owners(tensor: Any) -> bool:
    """Whether a view, or autograd, holds the tensor."""
    return bool(tensor._use_count() > 1)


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


def has_bias(layer: Module) -> bool:
    """This computes none that is parametrised."""
    return layer._parameters.get("bias", True) is not None


def is_parametrized(module: Module) -> bool:
    """This also takes a module that has no state yet."""
    return "parametrizations" in vars(module).get("_modules", ())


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
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or has_global_hooks()
    )


def is_called_as_usual(kind: type[Module]) -> bool:
    return kind._call_impl is Module._call_impl


def convolution_of(kind: type) -> Any:
    """The method of (x, weight, bias) that a convolution's forward calls; for others, None."""
    return getattr(kind, "_conv_forward", None)


def helpers_of(kind: type[Module]) -> tuple[str, ...]:
    """The private methods through which one of torch's forwards does its work."""
    if issubclass(kind, _InstanceNorm):
        return "_apply_instance_norm", "_handle_no_batch_input"
    return tuple(each for each in ("_conv_forward", "_output_padding") if hasattr(kind, each))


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
    frames = _C._dynamo.eval_frame
    skipping = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(call.__code__, skipping)
    op._op = call


def is_dynamo_watching() -> bool:
    return bool(dynamo_callback())


def is_watched() -> bool:
    """Whether anything is on that could tell a module's code from the calls that it makes.

    A checkpoint can, as it breaks off its recomputation.
    """
    return bool(
        _C._len_torch_function_stack()
        or torch.is_anomaly_enabled()
        or has_global_hooks()
        or is_dynamo_watching()
        or checkpoint_hooks()
    )


_LIBRARIES = "cudnn", "mkldnn", "flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp"
_SWITCHES = torch.get_default_dtype, *(getattr(_C, f"_get_{each}_enabled") for each in _LIBRARIES)


def switches() -> tuple[Any, ...]:
    """Those on which the dtype or the strides of a result depend, and that no signature has."""
    return *map(call, _SWITCHES), *_C._get_sdp_priority_order()


_KERNEL_SWITCHES = (
    torch.are_deterministic_algorithms_enabled,
    *(getattr(_C, f"_get_cudnn_{each}") for each in ("enabled", "benchmark", "deterministic")),
    *(functools.partial(_C._get_fp32_precision_getter, "cuda", op) for op in ("matmul", "conv")),
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
)


def kernel_switches() -> tuple[Any, ...]:
    """Those by which ATen's ops choose their kernels."""
    return tuple(map(call, _KERNEL_SWITCHES))


def is_jit_tracing() -> bool:
    return _C._get_tracing_state() is not None


is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled


def is_autocast_to_float32(op: str, device_type: str) -> bool:
    """For an op that is on no other list of autocast's."""
    key = f"Autocast{device_type.upper()}"
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key))


assertion: Callable[[bool, str], None] = torch._assert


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


def process_group(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)
