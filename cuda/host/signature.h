// All that can change what a call does, but for its tensors' addresses and values, as one string.
#pragma once

#include <ATen/Context.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/python_variable.h>
#include <unistd.h>

#include <cstring>
#include <string_view>

#include "arithmetic.h"

namespace at::autocast {
// Its header would add a third to the build.
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}  // namespace at::autocast

namespace hybridops {

using Tensors = c10::SmallVector<at::Tensor, 24>;

// Each `add` returns false for what no signature can describe.
//
// An open one is the form of a call. It leaves out the sizes, the strides and the numbers in an
// argument's list, but for whole ones below 2.
class Signature {
 public:
  Tensors tensors;  // in the order in which they were added
  Values numbers;   // likewise, those that are left out

  explicit Signature(bool is_open = false) : is_open_(is_open) {}

  std::string_view text() const { return {text_.data(), text_.size()}; }

  // Tracers, dispatch modes and torch.func each add a key to the thread's.
  bool add_modes() {
    const auto keys = c10::impl::tls_local_dispatch_key_set();
    if (!c10::default_included_set.isSupersetOf(keys.included_)) return false;
    if (torch::autograd::ForwardADLevel::try_get_by_idx(0)) return false;
    if (keys.excluded_.has(c10::DispatchKey::Python)) return false;  // the recorder would be blind
    const at::Context& context = at::globalContext();
    const auto telling =
        c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    put(keys.included_.raw_repr(), (keys.excluded_ & telling).raw_repr(),
        c10::GradMode::is_enabled(), at::autocast::get_autocast_dtype(at::kCUDA),
        at::autocast::get_autocast_dtype(at::kCPU), context.deterministicAlgorithms(),
        context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL),
        context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV));
    return true;
  }

  // Python changes the environment only while it holds the GIL, and so must the caller.
  void add_settings() {
    for (char** entry = environ; entry && *entry; ++entry) {
      if (**entry == 'H' && std::strncmp(*entry, "HYBRIDOPS_", 10) == 0) put_text('e', *entry);
    }
  }

  bool add(const at::Tensor& tensor) {
    if (tensor.defined()) {
      using Key = c10::DispatchKey;
      constexpr c10::DispatchKeySet plain{
          Key::CPU,         Key::CUDA,         Key::AutogradCPU,    Key::AutogradCUDA,
          Key::AutocastCPU, Key::AutocastCUDA, Key::ADInplaceOrView};
      if (!plain.isSupersetOf(tensor.key_set())) return false;
      uint32_t twin = 0;
      while (twin < tensors.size() && !tensors[twin].is_same(tensor)) ++twin;
      const uint8_t misalignment = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16;
      put('t', tensor.key_set().raw_repr(), tensor.scalar_type(), tensor.device().index(),
          tensor.requires_grad(), misalignment, twin, uint8_t(tensor.dim()));
      for (const int64_t size : tensor.sizes()) put_size(size);
      for (const int64_t stride : tensor.strides()) put_size(stride);
    } else {
      put('n');
    }
    tensors.push_back(tensor);
    return true;
  }

  // Only exact types, since a subclass can do anything.
  bool add(PyObject* value, int depth = 0) {
    if (THPVariable_CheckExact(value)) return add(THPVariable_Unpack(value));
    if (value == Py_None || PyBool_Check(value) || THPDtype_Check(value)) {
      put('c', value);
    } else if (PyFloat_CheckExact(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      is_open_&& depth > 1 ? leave_out('F', number) : put('f', number);
    } else if (PyLong_CheckExact(value)) {
      int overflow;
      const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
      depth > 1 ? put_size(number) : put('i', number);
      return !overflow;
    } else if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
      const auto letters = static_cast<const char*>(PyUnicode_DATA(value));
      put_text('s', {letters, size_t(PyUnicode_GET_LENGTH(value))});
    } else if ((PyTuple_CheckExact(value) || PyList_CheckExact(value)) && depth < 3) {
      put('l', Py_TYPE(value), PySequence_Fast_GET_SIZE(value));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        if (!add(PySequence_Fast_GET_ITEM(value, i), depth + 1)) return false;
      }
    } else if (PyDict_CheckExact(value) && depth == 0) {
      put('d', PyDict_GET_SIZE(value));
      PyObject *name, *item;
      for (Py_ssize_t place = 0; PyDict_Next(value, &place, &name, &item);) {
        if (!add(name, 1) || !add(item, 1)) return false;
      }
    } else {
      return false;
    }
    return true;
  }

 private:
  template <class... Values>
  void put(Values... values) {
    const size_t size = text_.size();
    text_.resize_for_overwrite(size + (sizeof values + ...));
    char* end = text_.data() + size;
    ((std::memcpy(end, &values, sizeof values), end += sizeof values), ...);
  }

  void leave_out(char kind, double number) {
    put(kind);
    numbers.push_back(number);
  }

  void put_size(int64_t size) {
    is_open_&& size > 1 && size < int64_t(1) << 50 ? leave_out('I', size) : put('i', size);
  }

  void put_text(char kind, std::string_view text) {
    put(kind, text.size());
    text_.append(text.begin(), text.end());
  }

  c10::SmallVector<char, 1024> text_;
  bool is_open_;
};

}  // namespace hybridops
