// The signature of a module: its class and all that it holds, down through its submodules.
//
// A class counts by its version tag. Python clears that when the class or a base changes, and draws
// a new one at the next lookup.
#pragma once

#include <pybind11/pybind11.h>

#include <unordered_map>

#include "signature.h"

namespace hybridops {

namespace py = pybind11;

class State : public Signature {
 public:
  // What is known only by its address. Whoever relies on one's value must keep it alive.
  py::list others;
  // Those of them whose attributes are described too, as a module's are.
  py::list callables;

  explicit State(py::handle module_class) : module_class_(module_class) {}

  // False for a module that holds too much, or a tensor that is not plain.
  bool add_held(py::handle value, int depth = 0) {
    if (++values_ > kMaxValues || tensors.size() > kMaxTensors || depth > kMaxDepth) return false;
    PyObject* const object = value.ptr();
    PyTypeObject* const type = Py_TYPE(object);
    if (type == &PyDict_Type || type == &PyODict_Type) return add_items(value, depth);
    if (type == &PyTuple_Type || type == &PyList_Type) {
      put('l', type, PySequence_Fast_GET_SIZE(object));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
        if (!add_held(PySequence_Fast_GET_ITEM(object, i), depth + 1)) return false;
      }
    } else if (type == &PySet_Type) {
      put('S', uint16_t(PySet_GET_SIZE(object)));
      if (PySet_GET_SIZE(object)) return add_as_list(value, depth);
    } else if (THPVariable_CheckExact(object)) {
      put('p', type, type->tp_version_tag);
      return add(object);
    } else if (type == &PyMethod_Type) {
      put('b', PyMethod_GET_FUNCTION(object));
      return add_held(PyMethod_GET_SELF(object), depth + 1);
    } else if (PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(module_class_.ptr()))) {
      return add_module(value, depth);
    } else if (!add(object)) {
      put('o', type, object);
      others.append(value);
      if (is_plain_callable(type)) {
        callables.append(value);
        return add_module(value, depth);
      }
    }
    return true;
  }

 private:
  static constexpr size_t kMaxValues = 1 << 15, kMaxTensors = 1 << 10;
  static constexpr int kMaxDepth = 64;

  // Whether its instances can be called, and its bases are all written in Python.
  static bool is_plain_callable(PyTypeObject* type) {
    if (!type->tp_call || !type->tp_dictoffset) return false;
    const auto is_pythons = [](PyTypeObject* each) {
      return PyType_HasFeature(each, Py_TPFLAGS_HEAPTYPE) &&
             !PyType_HasFeature(each, Py_TPFLAGS_IMMUTABLETYPE);
    };
    while (is_pythons(type)) type = type->tp_base;
    return type == &PyBaseObject_Type;
  }

  bool add_module(py::handle module, int depth) {
    const auto [first, is_new] = modules_.try_emplace(module.ptr(), modules_.size());
    put('m', first->second);
    if (!is_new) return true;
    PyTypeObject* const type = Py_TYPE(module.ptr());
    if (!type->tp_version_tag) py::hasattr(py::type::handle_of(module), "forward");
    put(type->tp_version_tag);
    PyObject* const members = PyObject_GenericGetDict(module.ptr(), nullptr);
    if (!members) throw py::error_already_set();
    return add_held(py::reinterpret_steal<py::object>(members), depth + 1) && type->tp_version_tag;
  }

  bool add_items(py::handle mapping, int depth) {
    const bool is_ordered = PyODict_CheckExact(mapping.ptr());
    const Py_ssize_t size = PyDict_GET_SIZE(mapping.ptr());
    put(is_ordered ? 'D' : 'd', uint16_t(size));
    // An ordered one keeps its order apart from its table.
    if (is_ordered && size > 1 && !add_as_list(mapping, depth)) return false;
    return add_table(mapping, depth);
  }

  bool add_as_list(py::handle items, int depth) {
    return add_held(py::list(py::reinterpret_borrow<py::object>(items)), depth + 1);
  }

  bool add_table(py::handle mapping, int depth) {
    PyObject *name, *item;
    for (Py_ssize_t place = 0; PyDict_Next(mapping.ptr(), &place, &name, &item);) {
      // Names would be most of the text, and each has its 64-bit hash at hand.
      if (PyUnicode_CheckExact(name)) {
        put('k', PyObject_Hash(name));
      } else if (!add_held(name, depth + 1)) {
        return false;
      }
      if (!add_held(item, depth + 1)) return false;
    }
    return true;
  }

  py::handle module_class_;
  std::unordered_map<PyObject*, uint32_t> modules_;
  size_t values_ = 0;
};

}  // namespace hybridops
