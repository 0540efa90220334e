// The host runtime: loads compiled kernels, and launches a whole plan in one call from Python.
//
// Only replay.cpp needs torch's headers, so the two build side by side.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "driver.h"
#include "gemm.h"
#include "runner.h"

namespace py = pybind11;
using hybridops::Runner;

namespace hybridops {
void bind_replay(py::module_& module);
}

namespace {

// A kernel on one device. It is never unloaded, because a CUDA graph may outlive its plan.
struct Function {
  CUcontext context;
  CUfunction handle;

  Function(const std::string& cubin, const std::string& name, int device)
      : context(primary_context(device)) {
    ContextGuard guard(context);
    CUmodule module;
    CALL(cuModuleLoadData, &module, cubin.data());
    CALL(cuModuleGetFunction, &handle, module, name.c_str());
    int limit, fixed;
    CALL(cuDeviceGetAttribute, &limit, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
         device);
    CALL(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle);
    CALL(cuFuncSetAttribute, handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
         limit - fixed);
  }

  int blocks_per_multiprocessor(int threads, size_t shared_bytes) const {
    ContextGuard guard(context);
    int blocks;
    CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, handle, threads, shared_bytes);
    return blocks;
  }
};

// Where a kernel argument comes from, and so what its number means.
enum class Source { constant, operand, scalar, workspace };
using Argument = std::pair<Source, uint64_t>;
constexpr size_t max_arguments = 64;

struct Launch {
  Function function;
  unsigned blocks, threads, shared_bytes, cluster;
  bool cooperative, starts_early;
  std::vector<Argument> arguments;
};

class Plan : public Runner {
 public:
  // The first `zeroed_words` 32-bit words of the workspace are cleared before each run.
  Plan(std::vector<Launch> launches, size_t zeroed_words)
      : launches_(std::move(launches)), zeroed_words_(zeroed_words) {
    if (launches_.empty()) throw std::invalid_argument("a plan needs a launch");
    for (const Launch& launch : launches_) {
      if (launch.arguments.size() > max_arguments)
        throw std::invalid_argument("too many arguments");
    }
  }

  void run(const uint64_t* operands, size_t operand_count, const std::vector<float>& scalars,
           uint64_t workspace, uint64_t stream_handle) override {
    const auto stream = reinterpret_cast<CUstream>(stream_handle);
    ContextGuard guard(launches_[0].function.context);
    if (zeroed_words_) CALL(cuMemsetD32Async, workspace, 0, zeroed_words_, stream);
    for (const Launch& launch : launches_) {
      // The driver reads as many bytes of a value as the kernel declares: here, the low ones.
      std::array<uint64_t, max_arguments> values;
      std::array<void*, max_arguments> pointers;
      for (size_t i = 0; i < launch.arguments.size(); ++i) {
        const auto [source, number] = launch.arguments[i];
        values[i] = number;
        if (source == Source::operand) {
          if (number >= operand_count) throw std::out_of_range("an operand is missing");
          values[i] = operands[number];
        }
        if (source == Source::scalar) std::memcpy(&values[i], &scalars.at(number), sizeof(float));
        if (source == Source::workspace) values[i] += workspace;
        pointers[i] = &values[i];
      }
      CUlaunchAttribute attributes[2]{};
      unsigned count = 0;
      const auto add = [&](CUlaunchAttributeID id) {
        attributes[count].id = id;
        return &attributes[count++].value;
      };
      if (launch.cluster > 1) {
        add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)->clusterDim = {launch.cluster, 1, 1};
      }
      if (launch.cooperative) {
        add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE)->cooperative = 1;
      } else if (launch.starts_early) {
        add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            ->programmaticStreamSerializationAllowed = 1;
      }
      const CUlaunchConfig config{launch.blocks,       1,      1,          launch.threads, 1, 1,
                                  launch.shared_bytes, stream, attributes, count};
      CALL(cuLaunchKernelEx, &config, launch.function.handle, pointers.data(), nullptr);
    }
  }

 private:
  std::vector<Launch> launches_;
  size_t zeroed_words_;
};

// One algorithm of a Gemm. Its operands are those of a GemmProblem, whose left factor is B.
class Product : public Runner {
 public:
  Product(std::shared_ptr<Gemm> gemm, size_t rank) : gemm_(std::move(gemm)), rank_(rank) {}

  void run(const uint64_t* operands, size_t count, const std::vector<float>&, uint64_t workspace,
           uint64_t stream) override {
    if (count != 5) throw std::invalid_argument("a product has five operands");
    gemm_->run(rank_, {operands[1], operands[0], operands[2], operands[3], operands[4]}, workspace,
               stream);
  }

 private:
  std::shared_ptr<Gemm> gemm_;
  size_t rank_;
};

}  // namespace

PYBIND11_MODULE(hybridops_runtime, module) {
  py::enum_<Source>(module, "Source")
      .value("constant", Source::constant)
      .value("operand", Source::operand)
      .value("scalar", Source::scalar)
      .value("workspace", Source::workspace);
  py::class_<Function>(module, "Function")
      .def(py::init<const std::string&, const std::string&, int>())
      .def("blocks_per_multiprocessor", &Function::blocks_per_multiprocessor);
  py::class_<Launch>(module, "Launch")
      .def(py::init<Function, unsigned, unsigned, unsigned, unsigned, bool, bool,
                    std::vector<Argument>>());
  py::class_<Gemm, std::shared_ptr<Gemm>>(module, "Gemm")
      .def(py::init<const std::string&, int, int, const Attributes&, const Attributes&,
                    const std::array<Layout, 3>&>())
      .def("add_variant", &Gemm::add_variant)
      .def("identities", &Gemm::identities)
      .def("workspace_bytes", &Gemm::workspace_bytes);
  module.def("cublas_version", &cublas_version);
  // A launch blocks while the stream's queue is full; other Python threads go on meanwhile.
  py::class_<Runner, std::shared_ptr<Runner>>(module, "Runner", py::module_local())
      .def(
          "run",
          [](Runner& runner, const std::vector<uint64_t>& operands,
             const std::vector<float>& scalars, uint64_t workspace, uint64_t stream) {
            runner.run(operands.data(), operands.size(), scalars, workspace, stream);
          },
          py::call_guard<py::gil_scoped_release>());
  py::class_<Plan, Runner, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init<std::vector<Launch>, size_t>());
  py::class_<Product, Runner, std::shared_ptr<Product>>(module, "Product")
      .def(py::init<std::shared_ptr<Gemm>, size_t>());
  hybridops::bind_replay(module);
}
