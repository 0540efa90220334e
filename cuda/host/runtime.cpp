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
#include "held.h"
#include "runner.h"

namespace py = pybind11;
using hybridops::Runner;

namespace hybridops {
void bind_replay(py::module_& module);
}

namespace {

// A kernel for any context of one device. It is never unloaded, because a CUDA graph may outlive
// its plan. The image is a cubin, or PTX.
struct Function {
  Gpu gpu;
  CUkernel kernel;

  Function(const std::string& image, const std::string& name, int device) : gpu(device) {
    ContextGuard guard(gpu);
    CUlibrary library;
    CALL(cuLibraryLoadData, &library, image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    CALL(cuLibraryGetKernel, &kernel, library, name.c_str());
    int limit, fixed;
    CALL(cuDeviceGetAttribute, &limit, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
         gpu.device);
    CALL(cuKernelGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, gpu.device);
    CALL(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit - fixed,
         kernel, gpu.device);
  }

  int blocks_per_multiprocessor(int threads, size_t shared_bytes) const {
    ContextGuard guard(gpu);
    int blocks;
    CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, loaded(), threads, shared_bytes);
    return blocks;
  }

  int largest_cluster(unsigned blocks, unsigned threads, unsigned shared_bytes) const {
    ContextGuard guard(gpu);
    const CUlaunchConfig config{blocks, 1, 1, threads, 1, 1, shared_bytes};
    int size;
    CALL(cuOccupancyMaxPotentialClusterSize, &size, loaded(), &config);
    return size;
  }

 private:
  CUfunction loaded() const {
    CUfunction function;
    CALL(cuKernelGetFunction, &function, kernel);
    return function;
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

// Whether the launch asks for more of the GPU at once than this context has.
bool is_refused(const Launch& launch, CUresult result) {
  return (launch.cooperative || launch.cluster > 1) &&
         (result == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE ||
          result == CUDA_ERROR_INVALID_CLUSTER_SIZE ||
          result == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES || result == CUDA_ERROR_NOT_SUPPORTED);
}

class Plan : public Runner {
 public:
  // The first `zeroed_words` 32-bit words of the workspace are cleared before each run. If the
  // first launch is refused, `stand_in(operands, scalars)` does the work.
  Plan(std::vector<Launch> launches, size_t zeroed_words, py::object stand_in)
      : launches_(std::move(launches)),
        zeroed_words_(zeroed_words),
        stand_in_(hybridops::hold(std::move(stand_in))) {
    if (launches_.empty()) throw std::invalid_argument("a plan needs a launch");
    for (const Launch& launch : launches_) {
      if (launch.arguments.size() > max_arguments)
        throw std::invalid_argument("too many arguments");
    }
  }

  void run(const uint64_t* operands, size_t operand_count, const std::vector<float>& scalars,
           uint64_t workspace, uint64_t stream_handle) override {
    const auto stream = reinterpret_cast<CUstream>(stream_handle);
    ContextGuard guard(launches_[0].function.gpu);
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
      const auto kernel = reinterpret_cast<CUfunction>(launch.function.kernel);
      const CUresult result = DRIVER(cuLaunchKernelEx)(&config, kernel, pointers.data(), nullptr);
      if (&launch == &launches_[0] && is_refused(launch, result)) {
        py::gil_scoped_acquire gil;
        py::handle(stand_in_.get())(std::vector(operands, operands + operand_count), scalars);
        return;
      }
      check(result, "cuLaunchKernelEx");
    }
  }

 private:
  std::vector<Launch> launches_;
  size_t zeroed_words_;
  std::shared_ptr<PyObject> stand_in_;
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
      .def("blocks_per_multiprocessor", &Function::blocks_per_multiprocessor)
      .def("largest_cluster", &Function::largest_cluster);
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
      .def(py::init<std::vector<Launch>, size_t, py::object>(), py::arg("launches"),
           py::arg("zeroed_words"), py::arg("stand_in") = py::none());
  py::class_<Product, Runner, std::shared_ptr<Product>>(module, "Product")
      .def(py::init<std::shared_ptr<Gemm>, size_t>());
  hybridops::bind_replay(module);
}
