// Replays what an eager call did the last time that it had the same signature: its allocations, its
// launches and its autograd nodes. No op is known here: the recorder in Python writes the tapes.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <variant>

#include "arithmetic.h"
#include "held.h"
#include "runner.h"
#include "signature.h"

namespace py = pybind11;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

namespace hybridops {

// A tape's tensors lie in numbered slots, its arguments first. -1 stands for no tensor, and -2 for
// the workspace of a launch.
using Slots = std::vector<int>;
using Numbers = std::vector<Number>;
class Tape;

template <class Element>
c10::SmallVector<Element, 8> resolve(const Numbers& numbers, const Values& values) {
  c10::SmallVector<Element, 8> found;
  for (const Number& each : numbers) found.push_back(each.in(values));
  return found;
}

// Of a plain number, or of one that is traced.
Number number(py::handle given) {
  if (PyLong_Check(given.ptr()) || PyFloat_Check(given.ptr())) return {given.cast<double>()};
  return {0, given.attr("place").cast<int>()};
}

Numbers numbers(py::handle given) {
  Numbers found;
  for (const py::handle each : given) found.push_back(number(each));
  return found;
}

template <class List>
py::tuple wrap(const List& tensors) {
  py::tuple wrapped(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) wrapped[i] = py::cast(tensors[i]);
  return wrapped;
}

variable_list unwrap(py::handle result) {
  if (THPVariable_Check(result.ptr())) return {THPVariable_Unpack(result.ptr())};
  variable_list tensors;
  for (const py::handle each : result) {
    tensors.push_back(each.is_none() ? at::Tensor() : each.cast<at::Tensor>());
  }
  return tensors;
}

variable_list gather(const Tensors& tensors, const Slots& slots) {
  variable_list found;
  found.reserve(slots.size());
  for (const int slot : slots) found.push_back(slot < 0 ? at::Tensor() : tensors[slot]);
  return found;
}

void scatter(variable_list values, Tensors& tensors, const Slots& slots) {
  for (size_t i = 0; i < slots.size(); ++i) tensors[slots[i]] = std::move(values.at(i));
}

// Tapes by signature, and those that serve many sizes by their form.
class Table {
 public:
  using Tapes = std::vector<std::shared_ptr<const Tape>>;

  // `sign(signature)` describes the call. What the tape needs is then left in `signature`.
  template <class Sign>
  std::shared_ptr<const Tape> find(Signature& signature, Sign sign);

  // Gives the number of tapes under this key. With no tape, the key is only kept from the forms'.
  size_t add(const std::string& key, std::shared_ptr<const Tape> tape, bool is_form);

  void clear() {
    decltype(tapes_) old;  // freeing a tape takes the GIL, so the lock must be gone by then
    std::lock_guard lock(mutex_);
    old.swap(tapes_);
    has_forms_ = false;
  }

 private:
  static size_t hash(std::string_view text) { return std::hash<std::string_view>()(text); }

  Tapes* under(std::string_view key) {
    const auto [first, last] = tapes_.equal_range(hash(key));
    for (auto each = first; each != last; ++each) {
      if (each->second.first == key) return &each->second.second;
    }
    return nullptr;
  }

  std::unordered_multimap<size_t, std::pair<std::string, Tapes>> tapes_;
  bool has_forms_ = false;
  std::mutex mutex_;
};

struct Allocate {
  int slot;
  Numbers sizes, strides;
  at::ScalarType dtype;
};

// The offset is in elements, from the start of `base`.
struct View {
  int slot, base;
  Numbers sizes, strides;
  int64_t offset;
  bool grad_mode;
};

// An operand is a slot and an offset in bytes.
struct Launch {
  std::shared_ptr<Runner> runner;
  std::vector<std::pair<int, Number>> operands;
  Numbers scalars;
  Number workspace_bytes;
};

// One of torch's ops. `tensors` has a place among the arguments, and the slot that fills it.
struct Dispatch {
  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;
  std::vector<std::pair<int, int>> tensors;
  Slots outputs;
  bool grad_mode;
};

c10::IValue boxed(py::handle value) {
  if (value.is_none()) return {};
  if (PyBool_Check(value.ptr())) return value.cast<bool>();
  if (PyLong_Check(value.ptr())) return value.cast<int64_t>();
  if (PyFloat_Check(value.ptr())) return value.cast<double>();
  if (THPDtype_Check(value.ptr())) return reinterpret_cast<THPDtype*>(value.ptr())->scalar_type;
  return value.cast<std::vector<int64_t>>();
}

// Anything else, by way of Python. The function gets the tensors, and then the numbers.
struct Call {
  std::shared_ptr<PyObject> function;
  Slots inputs, outputs;
  bool grad_mode;
  Numbers numbers;
};

// A node's backward has tapes too. Where none fits, `backward(description, tensors)` is asked:
// those are the saved ones, and then the gradients.
struct Derivative {
  std::shared_ptr<Table> table;
  std::shared_ptr<PyObject> backward;
};

// Puts an autograd node behind outputs that earlier steps have made. Compiled autograd lets a node
// keep only numbers and tensors, so it gets its Derivative's address, and a tensor that owns that.
struct Attach {
  Slots inputs, outputs, saved;
  int64_t derivative;
  at::Tensor owner;
};

struct Drop {
  int slot;
};

struct Backward : torch::autograd::Function<Backward> {
  struct Made {
    const Attach& step;
    const Tensors& tensors;
  };

  static variable_list forward(AutogradContext* context, at::TensorList, const Made& made) {
    context->set_materialize_grads(false);
    context->save_for_backward(gather(made.tensors, made.step.saved));
    context->saved_data["derivative"] = made.step.derivative;
    context->saved_data["owner"] = made.step.owner;
    return gather(made.tensors, made.step.outputs);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients);
};

class Tape {
 public:
  using Step = std::variant<Allocate, View, Launch, Dispatch, Call, Attach, Drop>;

  // `single` says that the result is a tensor, and no tuple.
  Tape(size_t slots, Slots results, bool single, int device)
      : single(single),
        slots_(slots),
        results_(std::move(results)),
        device_(device < 0 ? at::kCPU : at::kCUDA, device) {}

  const bool single;
  std::vector<Formula> formulas;
  std::vector<Step> steps;
  // Whether a winner that it holds has been replaced.
  std::atomic<bool> is_stale = false;

  // The caller does not hold the GIL, because a launch blocks while the stream's queue is full.
  variable_list replay(Signature& call) const {
    c10::OptionalDeviceGuard guard;
    if (device_.is_cuda()) guard.reset_device(device_);
    // The recorder saw each op after autocast had done its work.
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    call.tensors.resize(slots_);
    for (const Step& step : steps) {
      std::visit([&](const auto& each) { take(each, call.tensors, call.numbers); }, step);
    }
    return gather(call.tensors, results_);
  }

 private:
  c10::Allocator* allocator() const {
    return device_.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                             : c10::GetAllocator(at::kCPU);
  }

  void take(const Allocate& step, Tensors& tensors, const Values& values) const {
    const c10::DispatchKeySet key(device_.is_cuda() ? c10::DispatchKey::CUDA
                                                    : c10::DispatchKey::CPU);
    tensors[step.slot] = at::detail::empty_strided_generic(resolve<int64_t>(step.sizes, values),
                                                           resolve<int64_t>(step.strides, values),
                                                           allocator(), key, step.dtype);
  }

  void take(const View& step, Tensors& tensors, const Values& values) const {
    const c10::AutoGradMode mode(step.grad_mode);
    const at::Tensor& base = tensors[step.base];
    tensors[step.slot] = base.as_strided(resolve<int64_t>(step.sizes, values),
                                         resolve<int64_t>(step.strides, values),
                                         base.storage_offset() + step.offset);
  }

  void take(const Launch& step, Tensors& tensors, const Values& values) const {
    const size_t bytes = step.workspace_bytes.in(values);
    const auto workspace = bytes ? allocator()->allocate(bytes) : c10::DataPtr();
    c10::SmallVector<uint64_t, 64> addresses;
    for (const auto& [slot, offset] : step.operands) {
      void* const start = slot == -2 ? workspace.get()
                          : slot < 0 ? nullptr
                                     : tensors[slot].data_ptr();
      addresses.push_back(uint64_t(start) + int64_t(offset.in(values)));
    }
    const auto scalars = resolve<float>(step.scalars, values);
    void* stream = nullptr;
    if (device_.is_cuda()) {
      stream = c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(device_).native_handle();
    }
    step.runner->run(addresses.data(), addresses.size(), scalars.data(), scalars.size(),
                     uint64_t(workspace.get()), uint64_t(stream));
  }

  void take(const Dispatch& step, Tensors& tensors, const Values&) const {
    const c10::AutoGradMode mode(step.grad_mode);
    std::vector<c10::IValue> stack = step.arguments;
    for (const auto& [place, slot] : step.tensors) stack[place] = tensors[slot];
    step.op.callBoxed(stack);
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      tensors[step.outputs[i]] = std::move(stack.at(i)).toTensor();
    }
  }

  void take(const Call& step, Tensors& tensors, const Values& values) const {
    const c10::AutoGradMode mode(step.grad_mode);
    py::gil_scoped_acquire gil;
    py::list given = wrap(gather(tensors, step.inputs));
    for (const Number& each : step.numbers) given.append(each.in(values));
    const py::object result = py::handle(step.function.get())(*given);
    if (!step.outputs.empty()) scatter(unwrap(result), tensors, step.outputs);
  }

  void take(const Attach& step, Tensors& tensors, const Values&) const {
    const variable_list inputs = gather(tensors, step.inputs);
    scatter(Backward::apply(at::TensorList(inputs), Backward::Made{step, tensors}), tensors,
            step.outputs);
  }

  void take(const Drop& step, Tensors& tensors, const Values&) const { tensors[step.slot].reset(); }

  size_t slots_;
  Slots results_;
  c10::Device device_;
};

template <class Sign>
std::shared_ptr<const Tape> Table::find(Signature& signature, Sign sign) {
  if (!sign(signature)) return nullptr;
  std::lock_guard lock(mutex_);
  if (const Tapes* own = under(signature.text())) {
    return own->empty() || own->back()->is_stale ? nullptr : own->back();
  }
  Signature form(true);
  const Tapes* tapes = has_forms_ && sign(form) ? under(form.text()) : nullptr;
  // The oldest comes first, so that a size stays with its plan.
  for (size_t i = 0; tapes && i < tapes->size(); ++i) {
    const auto& tape = (*tapes)[i];
    signature.numbers = form.numbers;
    if (!tape->is_stale && evaluate(tape->formulas, signature.numbers)) return tape;
  }
  return nullptr;
}

size_t Table::add(const std::string& key, std::shared_ptr<const Tape> tape, bool is_form) {
  Tapes old;  // as in `clear`
  std::lock_guard lock(mutex_);
  Tapes* tapes = under(key);
  if (!tapes) tapes = &tapes_.emplace(hash(key), std::pair(key, Tapes()))->second.second;
  old.swap(*tapes);
  std::copy_if(old.begin(), old.end(), std::back_inserter(*tapes),
               [](const auto& each) { return !each->is_stale; });
  if (tape) tapes->push_back(tape);
  has_forms_ |= is_form;
  return tapes->size();
}

// The signature or None, the call's tensors, its form, and the numbers that the form leaves out.
template <class Sign>
py::tuple description(Sign sign) {
  Signature signature, form(true);
  const bool is_signed = sign(signature) && sign(form);
  py::list left_out;
  for (const double each : form.numbers) left_out.append(each);
  return py::make_tuple(is_signed ? py::object(py::bytes(signature.text())) : py::none(),
                        wrap(signature.tensors), py::bytes(form.text()), left_out);
}

variable_list Backward::backward(AutogradContext* context, const variable_list& gradients) {
  const auto derivative = reinterpret_cast<Derivative*>(context->saved_data["derivative"].toInt());
  variable_list tensors = context->get_saved_variables(), found;
  tensors.insert(tensors.end(), gradients.begin(), gradients.end());
  const auto sign = [&](Signature& signature) {
    bool is_signed = !c10::GradMode::is_enabled() && signature.add_modes();
    for (const at::Tensor& each : tensors) is_signed = is_signed && signature.add(each);
    return is_signed;
  };
  Signature signature;
  if (const auto tape = derivative->table->find(signature, sign)) {
    found = tape->replay(signature);
  } else {
    py::gil_scoped_acquire gil;
    found = unwrap(py::handle(derivative->backward.get())(description(sign), wrap(tensors)));
  }
  found.emplace_back();  // for `Made`
  return found;
}

auto signer(const py::args& parts) {
  return [&parts](Signature& signature) {
    if (!signature.add_modes()) return false;
    signature.add_settings();
    for (const py::handle part : parts) {
      if (!signature.add(part.ptr())) return false;
    }
    return true;
  };
}

// The result of the call that these parts describe, or None if there is no tape for it.
py::object replay(Table& table, const py::args& parts) {
  HANDLE_TH_ERRORS
  Signature signature;
  const auto tape = table.find(signature, signer(parts));
  if (!tape) return py::none();
  variable_list results;
  {
    py::gil_scoped_release released;
    results = tape->replay(signature);
  }
  return tape->single ? py::cast(results[0]) : py::object(wrap(results));
  END_HANDLE_TH_ERRORS_PYBIND
}

void bind_replay(py::module_& module) {
  module.def("description", [](const py::args& parts) { return description(signer(parts)); });
  py::class_<Table, std::shared_ptr<Table>>(module, "Table", py::module_local())
      .def(py::init<>())
      .def("add", [](Table& table, const std::string& key, std::shared_ptr<Tape> tape,
                     bool is_form) { return table.add(key, tape, is_form); })
      .def("clear", &Table::clear)
      .def("replay", &replay);
  py::class_<Tape, std::shared_ptr<Tape>>(module, "Tape", py::module_local())
      .def(py::init<size_t, Slots, bool, int>())
      .def("retire", [](Tape& tape) { tape.is_stale = true; })
      .def("set_formulas",
           [](Tape& tape, std::vector<std::tuple<char, py::object, py::object>> lines) {
             for (const auto& [sign, left, right] : lines)
               tape.formulas.push_back({sign, number(left), number(right)});
           })
      .def("allocate",
           [](Tape& tape, int slot, py::handle sizes, py::handle strides, py::handle dtype) {
             TORCH_CHECK_TYPE(THPDtype_Check(dtype.ptr()), "a dtype is needed");
             const auto type = reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
             tape.steps.emplace_back(Allocate{slot, numbers(sizes), numbers(strides), type});
           })
      .def("view",
           [](Tape& tape, int slot, int base, py::handle sizes, py::handle strides, int64_t offset,
              bool grad_mode) {
             tape.steps.emplace_back(
                 View{slot, base, numbers(sizes), numbers(strides), offset, grad_mode});
           })
      .def("launch",
           [](Tape& tape, std::shared_ptr<Runner> runner,
              std::vector<std::pair<int, py::object>> operands, py::handle scalars,
              py::handle bytes) {
             Launch step{runner, {}, numbers(scalars), number(bytes)};
             for (const auto& [slot, offset] : operands)
               step.operands.emplace_back(slot, number(offset));
             tape.steps.emplace_back(std::move(step));
           })
      .def("dispatch",
           [](Tape& tape, const char* name, const char* overload, py::list arguments,
              std::vector<std::pair<int, int>> tensors, Slots outputs, bool grad_mode) {
             const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
             Dispatch step{op, {}, tensors, outputs, grad_mode};
             for (const py::handle each : arguments) step.arguments.push_back(boxed(each));
             tape.steps.emplace_back(std::move(step));
           })
      .def("call",
           [](Tape& tape, py::object function, Slots inputs, Slots outputs, bool grad_mode,
              py::handle more) {
             tape.steps.emplace_back(
                 Call{hold(function), inputs, outputs, grad_mode, numbers(more)});
           })
      .def("attach",
           [](Tape& tape, Slots inputs, Slots outputs, Slots saved, std::shared_ptr<Table> table,
              py::object backward) {
             const auto derivative =
                 std::make_shared<Derivative>(Derivative{table, hold(backward)});
             const at::Tensor owner = at::from_blob(
                 derivative.get(), {1}, [derivative](void*) {}, at::TensorOptions(at::kByte));
             tape.steps.emplace_back(
                 Attach{inputs, outputs, saved, int64_t(derivative.get()), owner});
           })
      .def("drop", [](Tape& tape, int slot) { tape.steps.emplace_back(Drop{slot}); });
}

}  // namespace hybridops
