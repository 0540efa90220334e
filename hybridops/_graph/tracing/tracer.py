"""Has Dynamo trace one call of a function, and gives the code and the guards that it makes."""

import collections
import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo import convert_frame, exc, pgo, symbolic_convert
from torch._dynamo.bytecode_transformation import create_call_function, create_swap
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.hooks import Hooks
from torch.fx import GraphModule

from hybridops._graph.capture import NotCaptured
from hybridops._graph.tracing.callees import CALLEE, CHECKPOINTED, entering
from hybridops._graph.tracing.watch import Watch, wrapping
from hybridops._runtime import torch_private

lock = convert_frame.compile_lock

_RESUME, _GRAPH = "__resume_at", "__compiled_fn"
_GLOBALS = _RESUME, _GRAPH, CALLEE, CHECKPOINTED
# After a graph break, these would find only the variables that Dynamo thinks are still needed.
_LOOKING = {"locals", "vars", "eval", "exec", "_getframe", "currentframe", "breakpoint"}
_SETTINGS = {
    # Hooks come later, and parameters are converted or frozen in place.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "use_lamba_guard_for_object_aliasing": False,  # which is slower
    # Torch's ops would give other random numbers and other dtypes.
    "trace_numpy": False,
    # A failed `assert` would end the process on the GPU.
    "rewrite_assert_with_torch_assert": False,
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "automatic_dynamic_local_pgo": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "nested_graph_breaks": False,
    "caching_precompile": False,
    "record_runtime_overhead": False,
    "invalidate_compile_context_weakrefs": True,
    "run_gc_after_compile": False,
}

# For the code of what follows a graph break, or of a method at which a graph has ended, it gives
# a decorator for the functions with that code. Its second argument tells whether it is a method.
Resumer = Callable[[CodeType, bool], Callable[[Any], Callable[..., Any]]]


class Memory:
    """What Dynamo has learnt of the numbers and the sizes that change."""

    def __init__(self) -> None:
        self.states: Any = collections.defaultdict(pgo.CodeState)


@dataclass(eq=False)
class Trace:
    """`code` takes the place of the function's. Without it, the function must run as it is.

    `reason` tells why there is no code, or why its graph ends before the function does. `is_error`
    is set if the function may be about to raise.
    """

    code: CodeType | None
    reason: str
    hooked: str | weakref.ref[nn.Module] | None = None
    is_error: bool = False
    ends_early: bool = False
    _guards: Any = None
    _members: tuple[Sequence[Any], ...] = ((), (), ())
    _identified: Sequence[weakref.ref[Any]] = ()
    _gone: Sequence[object] = ()
    # Torch changes its order of attention's kernels at their first call, so this is read after it.
    _attention: tuple[Any, ...] | None = None

    def is_for(self, owner: nn.Module | None) -> bool:
        """If it has ended at a module's hooks, it is only for as long as those are there."""
        if self.hooked is None:
            return True
        module: Any = self.hooked() if callable(self.hooked) else owner
        for name in self.hooked.split(".") if isinstance(self.hooked, str) else ():
            module = module if module is None else torch_private.submodules(module).get(name)
        return module is not None and torch_private.is_observed(module)

    def _is_current(self) -> bool:
        holders, names, due = self._members
        try:
            is_same = all(map(operator.is_, map(getattr, holders, names), due))
        except AttributeError:
            return False
        return is_same and not self._gone

    def _has_its_attention(self) -> bool:
        return self._attention is None or self._attention == torch_private.attention_switches()

    def holds(self, scope: dict[str, Any]) -> bool:
        """For a call with these variables."""
        return self._has_its_attention() and bool(self._guards.check(scope)) and self._is_current()

    def why_not(self, scope: dict[str, Any]) -> str:
        if not self._is_current():
            return "a method or a function was replaced"
        if not self._has_its_attention():
            return "other kernels are allowed for attention"
        parts = self._guards.check_verbose(scope).verbose_code_parts
        return str(parts[0]).partition("  #")[0].strip().partition("\n")[0] if parts else ""


def _make_closure(usual: Any, codegen: PyCodegen, name: str, code: CodeType) -> None:
    """An older Dynamo makes the function in place. This has the global make it, as a newer does."""
    if not name.startswith(_RESUME):
        return usual(codegen, name, code)  # type: ignore[no-any-return]
    loading = codegen.create_load_global(name, add=True)
    return codegen.extend_output([loading, *create_swap(2), *create_call_function(1, True)])


def _diverted(given: Any, scope: dict[str, Any], resumer: Resumer) -> Callable[..., Any]:
    """Dynamo's global is the function that resumes, or makes that from its cells."""
    if isinstance(given, FunctionType) and given.__code__.co_name != "_make_fn":
        return resumer(given.__code__, False)(given)
    is_code = isinstance(given, CodeType)
    cells = () if is_code else (each.cell_contents for each in given.__closure__)
    code = given if is_code else next(each for each in cells if isinstance(each, CodeType))
    enter = resumer(code, False)
    return lambda cells: enter(FunctionType(code, scope, closure=cells))


def _checkpointing(enter: Callable[..., Any]) -> Callable[..., Any]:
    return lambda usual: lambda method, /, *args, **kwargs: usual(enter(method), *args, **kwargs)


def _convert(frame: Any, backend: Callable[..., Any], memory: Memory, watch: Watch) -> Any:
    with (
        torch._dynamo.config.patch(_SETTINGS),
        mock.patch.object(pgo, "_CODE_STATE", memory.states),
        mock.patch.object(convert_frame, "has_tensor_in_frame", return_value=True),
        mock.patch.object(symbolic_convert, "get_funcname", return_value=None),  # it parses files
        wrapping(PyCodegen, "make_function_with_closure", _make_closure),
        watch.installed(),
        entering(),
    ):
        convert = convert_frame.convert_frame_assert(backend, one_graph=False)
        return convert(frame, None, Hooks(), {}).guarded_code


def trace(
    code: CodeType,
    function: FunctionType,
    scope: dict[str, Any],
    owner: nn.Module | None,
    *,
    backend: Callable[[GraphModule, Sequence[Any]], Callable[..., Any]],
    resumer: Resumer,
    memory: Memory,
    earlier: Mapping[int, Sequence[Tensor]],
    apart: Collection[int],
) -> Trace:
    """`code` is a copy of the function's, and `scope` has its variables. Hold the `lock`."""
    watch, names = Watch(owner, earlier, apart), function.__globals__
    frame = SimpleNamespace(
        f_code=code,
        f_func=function,
        f_globals=names,
        f_locals=dict(scope),
        f_builtins=getattr(function, "__builtins__"),  # noqa: B009
        closure=function.__closure__ or (),
    )
    try:
        made = _convert(frame, backend, memory, watch)
    except exc.Unsupported:
        made = None
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        text = str(cause).strip().partition("\n")[0]
        if isinstance(cause, NotCaptured):
            return Trace(None, text)
        return Trace(None, f"Dynamo fails on it with “{text}”", is_error=True)
    finally:
        frame.f_locals.clear()
    if made is None:
        return Trace(None, watch.reason, watch.hooked)
    if watch.ends_early and not _LOOKING.isdisjoint(code.co_names):
        return Trace(None, "it looks at its own variables")
    for name in (each for each in made.code.co_names if each.startswith(_RESUME)):
        names[name] = _diverted(names[name], names, resumer)
    for name in (each for each in made.code.co_names if each.startswith(CALLEE)):
        names[name] = resumer(names[name], True)
    for name in (each for each in made.code.co_names if each.startswith(CHECKPOINTED)):
        names[name] = _checkpointing(resumer(names[name], True))
    members = [(*place, due) for place, due in watch.members.items()]
    found = Trace(
        made.code,
        watch.reason if watch.ends_early else "",
        watch.hooked,
        ends_early=watch.ends_early,
        _guards=made.guard_manager,
        _members=tuple(zip(*members, strict=True)) or ((), (), ()),
        _identified=[*watch.identified.values()],
        _gone=watch.gone,
        _attention=torch_private.attention_switches() if watch.has_attention else None,
    )
    # Dynamo leaves these among the function's globals for as long as any note of its own lasts.
    own = (each for each in made.code.co_names if each.startswith(_GLOBALS))
    weakref.finalize(found, _release, names, [*own]).atexit = False
    return found


def _release(names: dict[str, Any], own: Sequence[str]) -> None:
    names.update((each, None) for each in own if each in names)
