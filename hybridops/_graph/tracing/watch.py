"""Where Dynamo would silently differ from eager Python, this ends the graph or adds a guard."""

import collections
import contextlib
import functools
import os
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo import exc, output_graph, pgo, symbolic_convert, variables
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.variables import builder, functions, higher_order_ops, misc, user_defined

from hybridops._graph.tracing import handlers, known
from hybridops._ops.sync_norm import ranks
from hybridops._runtime.torch_private import is_observed

CHECKPOINT = higher_order_ops.CheckpointHigherOrderVariable
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS, _CATCHES = "hybridops", "the code catches errors"


def _end_graph(reason: str) -> NoReturn:
    exc.unimplemented(gb_type=_OURS, context="", explanation=reason, hints=[])


def _explain(message: str, stack: Sequence[Any]) -> str:
    """One line, from Dynamo's page about a graph break."""
    title, *lines = [each.strip() for each in str(message).strip().splitlines()] or [""]
    if _OURS in (title, *lines):
        text = next(e for e in lines if e.startswith("Explanation: ")).partition(": ")[2]
    else:
        text = f"Dynamo stops with “{title.rstrip('.')}”"
    own = [each for each in stack if not each.filename.startswith(_TORCH)]
    return text + "".join(f" at {os.path.basename(e.filename)}:{e.lineno}" for e in own[-1:])


@contextlib.contextmanager
def wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the usual function before the arguments."""
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(usual, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    with mock.patch.object(owner, name, staticmethod(call) if is_static else call):
        yield


def _apply_function(usual: Any, *arguments: Any) -> Any:
    """A traced backward would read its variables too early, and have no second derivative."""
    if torch.is_grad_enabled():
        _end_graph("an autograd Function has a backward of its own")
    return usual(*arguments)


def _wrap_sequence(usual: Any, maker: Any, sequence: Any) -> Any:
    """An older Dynamo forgets the limit."""
    if isinstance(sequence, collections.deque) and sequence.maxlen is not None:
        _end_graph("it uses a deque of limited length")
    return usual(maker, sequence)


class Watch:
    """For one trace of a method of `owner`, or of a function.

    `earlier` has, by the identity of a tensor, what has been in its place in other calls. The graph
    ends at the modules whose identities are `apart`.
    """

    def __init__(
        self,
        owner: nn.Module | None,
        earlier: Mapping[int, Sequence[Tensor]],
        apart: Collection[int],
    ) -> None:
        self._earlier, self._apart = earlier, apart
        self._names = {id(m): name for name, m in owner.named_modules()} if owner else {}
        self._own, self._modules = dict(self._names), list[str]()
        # Why the graph ends, or why there is none.
        self.reason, self.ends_early = "", False
        # A module at whose hooks it ends: its name in the owner, or else a weak reference.
        self.hooked: str | weakref.ref[nn.Module] | None = None
        # The code that was traced, by its holders and their attributes.
        self.members: dict[tuple[Any, str], Any] = {}
        # Guards know some things by their addresses. Here they are, and any that have gone.
        self.identified: dict[int, weakref.ref[Any]] = {}
        self.gone: list[object] = []
        self.has_attention = False
        # Whether the code has asked if it is being traced.
        self._has_asked = False
        # How many of the functions that are being traced have an `lru_cache`.
        self._caches = 0

    def _call_module(self, usual: Any, variable: Any, *arguments: Any) -> Any:
        module = variable.value
        if is_observed(module):
            self.hooked = self._own.get(id(module)) or weakref.ref(module)
            _end_graph(f"a {type(module).__name__} has hooks, or a forward of its own")
        if id(module) in self._apart:
            _end_graph(f"a {type(module).__name__} with many like blocks is captured apart")
        if isinstance(module, nn.SyncBatchNorm) and ranks.has_company(module):
            _end_graph("a SyncBatchNorm talks to other ranks")
        if id(module) not in self._names:
            prefix = self._modules[-1] if self._modules else ""
            self._names |= {id(m): name for name, m in module.named_modules(prefix=prefix)}
        self._modules.append(self._names[id(module)])
        try:
            return usual(variable, *arguments)
        finally:
            self._modules.pop()

    def _inline(
        self, usual: Any, parent: Any, variable: Any, args: Any, *rest: Any, **options: Any
    ) -> Any:
        function = getattr(variable, "fn", None)
        if function is contextlib.suppress.__enter__:
            _end_graph(_CATCHES)
        if isinstance(function, types.FunctionType):
            self.members[function, "__code__"] = function.__code__
            first = args[0].unwrap() if args else None
            if issubclass(type(first), variables.UserDefinedObjectVariable):
                kind = type(first.value)  # type: ignore[union-attr]
                for name in _names_in(kind, function):
                    self.members[kind, name] = getattr(kind, name)
        return usual(parent, variable, args, *rest, **options)

    def _add_node(self, usual: Any, tracer: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        frame = tracer.output_graph.current_tx if kind.startswith("call") else None
        if frame is not None and self._caches:
            _end_graph("a function keeps its tensors in a cache")
        while frame is not None:
            is_caught = handlers.catches(frame.f_code, frame.current_instruction.offset)
            if is_caught and not tracer.output_graph.should_exit:
                _end_graph(_CATCHES)
            frame = frame.parent
        proxy = usual(tracer, kind, *args, **kwargs)
        if kind == "call_method" and hasattr(Tensor, name := proxy.node.target):
            self.members[Tensor, name] = getattr(Tensor, name)
        self.has_attention |= "attention" in getattr(proxy.node.target, "__name__", "")
        proxy.node.meta["module"] = self._modules[-1] if self._modules else ""
        proxy.node.meta["knows_of_tracing"] = self._has_asked
        return proxy

    def _call_torch(self, usual: Any, variable: Any, *arguments: Any) -> Any:
        if variable.value is torch.compiler.is_exporting:  # an older Dynamo always says yes
            return variables.ConstantVariable.create(False)
        self._has_asked |= variable.value is torch.compiler.is_compiling
        return usual(variable, *arguments)

    def _call_wrapped(self, usual: Any, variable: Any, *arguments: Any) -> Any:
        """Dynamo looks through a cache."""
        self._caches += (is_cached := hasattr(variable.wrapper_obj, "cache_info"))
        try:
            return usual(variable, *arguments)
        finally:
            self._caches -= is_cached

    def _record_sizes(self, usual: Any, frame: Any, name: str, tensor: Tensor) -> Any:
        """Dynamo makes a size symbolic once it has seen two values of it."""
        if id(tensor) in self._earlier:
            pgo.get_code_state()[pgo.CodeId.make(frame.f_code)].automatic_dynamic.pop(name, None)
            for each in self._earlier[id(tensor)]:
                usual(frame, name, each)
        return usual(frame, name, tensor)

    def _identify(self, usual: Any, manager: Any, thing: object, *rest: Any) -> int:
        """Dynamo would keep all guards, and what they hold, for as long as the thing lives."""
        with contextlib.suppress(TypeError):
            manager._weakrefs.setdefault(id(thing), weakref.ref(thing))
            self.identified.setdefault(id(thing), weakref.ref(thing, self.gone.append))
        return id(thing)

    def _guard_hooks(self, usual: Any, builder: Any, guard: Any) -> None:
        """A hook with keywords is in one of the other tables too."""
        if not guard.name.endswith("_with_kwargs"):
            usual(builder, guard)

    def _log(self, usual: Any, logger: Any, frame: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A message that is only ever logged once, as by `warning_once`, is logged right now."""
        method = getattr(logger.value, name, None)
        if (
            hasattr(method, "cache_info")
            and not kwargs
            and all(e.is_python_constant() for e in args)
        ):
            method(*(each.as_python_constant() for each in args))  # type: ignore[misc]
            return variables.ConstantVariable.create(None)
        return usual(logger, frame, name, args, kwargs)

    def _set_precision(self, usual: Any, *setting: str, **raw: bool) -> None:
        """An older Dynamo puts back the value that it read, which then ignores its parent."""
        if raw or torch._C._get_fp32_precision_getter(*setting[:2]) != setting[2]:
            usual(*setting, **raw)

    def _note_refusal(self, usual: Any, error: Any, *args: Any, **kwargs: Any) -> None:
        usual(error, *args, **kwargs)
        self.reason = self.reason or _explain(error.msg, error.real_stack or ())

    def _note_end(self, usual: Any, end: Any) -> None:
        self.ends_early = end.graph_break
        if end.graph_break and not (self.reason and self.hooked):
            self.reason = _explain(end.reason, end.user_stack)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Only under Dynamo's lock, as these changes are global."""

        def ending(reason: str) -> Callable[..., NoReturn]:
            return lambda *args, **kwargs: _end_graph(reason)

        draws = ending("it draws one of Python's random numbers")
        with contextlib.ExitStack() as stack, known.comparing():
            for each in (
                (variables.UnspecializedNNModuleVariable, "call_function", self._call_module),
                (
                    symbolic_convert.InliningInstructionTranslator,
                    "build_inline_tracer",
                    self._inline,
                ),
                (output_graph.SubgraphTracer, "create_proxy", self._add_node),
                (variables.TorchInGraphFunctionVariable, "call_function", self._call_torch),
                (functions.WrapperUserFunctionVariable, "call_function", self._call_wrapped),
                (misc.AutogradFunctionVariable, "call_apply", _apply_function),
                (misc.NumpyVariable, "call_function", known.call_numpy),
                (builder.VariableBuilder, "wrap_listlike", _wrap_sequence),
                (builder, "record_automatic_dynamic", self._record_sizes),
                (CheckFunctionManager, "id_ref", self._identify),
                (GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", self._guard_hooks),
                (misc.LoggingLoggerVariable, "call_method", self._log),
                (torch._C, "_set_fp32_precision_setter", self._set_precision),
                (exc.Unsupported, "__init__", self._note_refusal),
                (output_graph.GraphCompileReason, "__post_init__", self._note_end),
                (CHECKPOINT, "call_function", ending("a checkpoint runs as it is written")),
                (misc.RandomVariable, "call_method", draws),
                (user_defined, "call_random_fn", draws),
            ):
                stack.enter_context(wrapping(*each))
            yield


def _names_in(kind: type, function: types.FunctionType) -> list[str]:
    return [name for base in kind.__mro__ for name, each in vars(base).items() if each is function]
