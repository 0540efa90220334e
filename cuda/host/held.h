// A Python object that C++ keeps.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace hybridops {

// Autograd frees nodes on any thread, and also after Python has ended.
inline std::shared_ptr<PyObject> hold(pybind11::object object) {
  return {object.release().ptr(), [](PyObject* raw) {
            if (!Py_IsInitialized()) return;
            pybind11::gil_scoped_acquire gil;
            Py_DECREF(raw);
          }};
}

}  // namespace hybridops
