// The host runtime's two ways to give the GPU work: a plan's launches, and a matrix product.
//
// launcher.py and cublas.py describe that work, and do the same from Python until this is built.
// Only replay.cpp needs torch's headers, so the two build side by side.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "driver.h"
#include "held.h"
#include "runner.h"

namespace py = pybind11;
using hybridops::Runner;

namespace hybridops {
void bind_replay(py::module_& module);
}

namespace {

// The place of one of the call's words, and a number to add to that word.
using Argument = std::pair<size_t, uint64_t>;
// A kernel, the address of its CUlaunchConfig, its blocks and its arguments.
using Loaded = std::tuple<uintptr_t, uintptr_t, Argument, std::vector<Argument>>;
// As many as fit the 4 KB that a kernel may take.
constexpr size_t max_arguments = 512;

class Plan : public Runner {
 public:
  Plan(int device, const std::vector<Loaded>& launches, Argument zeroed_words,
       std::vector<int> refusals, py::object stand_in)
      : launches_(copy(launches)),
        gpu_(device),
        zeroed_words_(zeroed_words),
        refusals_(std::move(refusals)),
        stand_in_(hybridops::hold(std::move(stand_in))) {}

  void run(const uint64_t* operands, size_t operand_count, const float* scalars,
           size_t scalar_count, uint64_t workspace, uint64_t stream_handle) override {
    const size_t word_count = 2 + operand_count + scalar_count;
    if (word_count > max_arguments) throw std::invalid_argument("too many operands");
    std::array<uint64_t, max_arguments> words;
    words[0] = 0, words[1] = workspace;
    uint64_t* next = std::copy_n(operands, operand_count, &words[2]);
    for (size_t i = 0; i < scalar_count; ++i) std::memcpy(next++, scalars + i, sizeof(float));
    const auto read = [&](const Argument& argument) {
      if (argument.first >= word_count) throw std::out_of_range("an operand is missing");
      return words[argument.first] + argument.second;
    };

    const auto stream = reinterpret_cast<CUstream>(stream_handle);
    ContextGuard guard(gpu_);
    if (const size_t zeroed = read(zeroed_words_)) {
      CALL(cuMemsetD32Async, workspace, 0, zeroed, stream);
    }
    for (Launch& launch : launches_) {
      std::array<uint64_t, max_arguments> values;
      std::array<void*, max_arguments> pointers;
      for (size_t i = 0; i < launch.arguments.size(); ++i) {
        values[i] = read(launch.arguments[i]);
        pointers[i] = &values[i];
      }
      CUlaunchConfig config = launch.config;
      config.gridDimX = read(launch.blocks);
      config.hStream = stream;
      config.attrs = launch.attributes.data();
      const CUresult result =
          DRIVER(cuLaunchKernelEx)(&config, launch.kernel, pointers.data(), nullptr);
      if (&launch == &launches_[0] && std::count(refusals_.begin(), refusals_.end(), result)) {
        py::gil_scoped_acquire gil;
        py::handle(stand_in_.get())(std::vector(operands, operands + operand_count),
                                    std::vector(scalars, scalars + scalar_count));
        return;
      }
      check(result, "cuLaunchKernelEx");
    }
  }

 private:
  struct Launch {
    CUfunction kernel;
    CUlaunchConfig config;
    std::vector<CUlaunchAttribute> attributes;
    Argument blocks;
    std::vector<Argument> arguments;
  };

  static std::vector<Launch> copy(const std::vector<Loaded>& launches) {
    if (launches.empty()) throw std::invalid_argument("a plan needs a launch");
    std::vector<Launch> copies;
    for (const auto& [kernel, address, blocks, arguments] : launches) {
      if (arguments.size() > max_arguments) throw std::invalid_argument("too many arguments");
      const auto& config = *reinterpret_cast<const CUlaunchConfig*>(address);
      const std::vector attributes(config.attrs, config.attrs + config.numAttrs);
      copies.push_back(
          {reinterpret_cast<CUfunction>(kernel), config, attributes, blocks, arguments});
    }
    return copies;
  }

  std::vector<Launch> launches_;
  Gpu gpu_;
  Argument zeroed_words_;
  std::vector<int> refusals_;
  std::shared_ptr<PyObject> stand_in_;
};

// cublasLt.h needs headers that torch's wheels lack, so its functions and its objects come as
// addresses. The `owner` keeps those objects alive.
//
// The rows and the columns of A, B and D may follow the operands. It then takes any sizes.
class Product : public Runner {
 public:
  Product(int device, std::array<uintptr_t, 4> functions, std::array<uintptr_t, 5> objects,
          std::array<uint64_t, 8> algorithm, size_t workspace_bytes, py::object owner)
      : gpu_(device),
        functions_(functions),
        objects_(objects),
        algorithm_(algorithm),
        workspace_bytes_(workspace_bytes),
        owner_(hybridops::hold(std::move(owner))) {}

  void run(const uint64_t* operands, size_t count, const float*, size_t, uint64_t workspace,
           uint64_t stream) override {
    if (count != 5 && count != 11) throw std::invalid_argument("a product has five operands");
    const uint64_t b = operands[0], a = operands[1], c = operands[2], bias = operands[3],
                   d = operands[4];
    const float alpha = 1.f, beta = c ? 1.f : 0.f;
    ContextGuard guard(gpu_);
    std::lock_guard lock(mutex_);  // the bias's address is part of the operation
    if (bias) call(set_attribute, objects_[1], bias_pointer, &bias, sizeof bias);
    for (size_t i = 5; i < count; i += 2) resize(objects_[2 + (i - 5) / 2], operands + i);
    const auto multiply = [&](const uint64_t* algorithm) {
      return status_of(matmul, objects_[0], objects_[1], &alpha, a, objects_[2], b, objects_[3],
                       &beta, c ? c : d, objects_[4], d, objects_[4], algorithm, workspace,
                       workspace_bytes_, stream);
    };
    const int status = multiply(algorithm_.data());
    // If the algorithm does not take the new sizes, the library picks one.
    check_status(status && count > 5 ? multiply(nullptr) : status);
  }

 private:
  enum Function { matmul, set_attribute, status_string, set_layout };
  static constexpr int bias_pointer = 8;                    // CUBLASLT_MATMUL_DESC_BIAS_POINTER
  static constexpr int rows = 2, columns = 3, leading = 4;  // CUBLASLT_MATRIX_LAYOUT_ROWS, ...

  void resize(uintptr_t layout, const uint64_t* sizes) const {
    call(set_layout, layout, rows, sizes, sizeof *sizes);
    call(set_layout, layout, columns, sizes + 1, sizeof *sizes);
    call(set_layout, layout, leading, sizes, sizeof *sizes);
  }

  template <class... Arguments>
  int status_of(Function function, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(functions_[function])(arguments...);
  }

  template <class... Arguments>
  void call(Function function, Arguments... arguments) const {
    check_status(status_of(function, arguments...));
  }

  void check_status(int status) const {
    if (!status) return;
    const auto explain = reinterpret_cast<const char* (*)(int)>(functions_[status_string]);
    throw std::runtime_error(std::string("cuBLASLt failed: ") + explain(status));
  }

  Gpu gpu_;
  std::array<uintptr_t, 4> functions_;
  std::array<uintptr_t, 5> objects_;  // the handle, the operation, and the layouts of A, B and D
  std::array<uint64_t, 8> algorithm_;
  size_t workspace_bytes_;
  std::shared_ptr<PyObject> owner_;
  std::mutex mutex_;
};

}  // namespace

PYBIND11_MODULE(hybridops_runtime, module) {
  // A launch blocks while the stream's queue is full; other Python threads go on meanwhile.
  py::class_<Runner, std::shared_ptr<Runner>>(module, "Runner", py::module_local())
      .def(
          "run",
          [](Runner& runner, const std::vector<uint64_t>& operands,
             const std::vector<float>& scalars, uint64_t workspace, uint64_t stream) {
            runner.run(operands.data(), operands.size(), scalars.data(), scalars.size(), workspace,
                       stream);
          },
          py::call_guard<py::gil_scoped_release>());
  py::class_<Plan, Runner, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init<int, const std::vector<Loaded>&, Argument, std::vector<int>, py::object>());
  py::class_<Product, Runner, std::shared_ptr<Product>>(module, "Product")
      .def(py::init<int, std::array<uintptr_t, 4>, std::array<uintptr_t, 5>,
                    std::array<uint64_t, 8>, size_t, py::object>());
  hybridops::bind_replay(module);
}
