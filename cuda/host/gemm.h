// Matrix products through cuBLASLt, with a handle of our own, so that torch's stays as it was.
//
// cublasLt.h needs headers that torch's wheels lack. So the few types are declared here, and
// cuda/gemm/plans.py passes in the values of the enumerations.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "driver.h"

namespace {

// Each is a number and the bytes of its value.
using Attributes = std::vector<std::pair<int, std::string>>;
// The type, the rows, the columns, and the attributes of a column-major matrix.
using Layout = std::tuple<int, uint64_t, uint64_t, Attributes>;

class Cublas {
 public:
  // Torch has loaded the library already, so its name is enough to find it.
  explicit Cublas(const std::string& name) : library_(dlopen(name.c_str(), RTLD_NOW)) {
    if (!library_) throw std::runtime_error(name + " was not found");
  }

  template <class Result, class... Arguments>
  auto find(const char* name) const {
    void* symbol = dlsym(library_, name);
    if (!symbol) throw std::runtime_error(std::string("cuBLASLt lacks ") + name);
    return reinterpret_cast<Result (*)(Arguments...)>(symbol);
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int status = find<int, Arguments...>(name)(arguments...)) {
      const char* message = find<const char*, int>("cublasLtGetStatusString")(status);
      throw std::runtime_error(std::string(name) + " failed: " + message);
    }
  }

  // An object of the library's, by the name that its functions start with.
  template <class... Arguments>
  std::shared_ptr<void> make(const std::string& kind, const Attributes& attributes,
                             Arguments... arguments) const {
    void* raw;
    call((kind + "Create").c_str(), &raw, arguments...);
    std::shared_ptr<void> object(raw, find<int, void*>((kind + "Destroy").c_str()));
    for (const auto& [number, value] : attributes) {
      call((kind + "SetAttribute").c_str(), raw, number, value.data(), value.size());
    }
    return object;
  }

 private:
  void* library_;
};

size_t cublas_version(const std::string& library) {
  return Cublas(library).find<size_t>("cublasLtGetVersion")();
}

// Lets the library allocate while a CUDA graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { CALL(cuThreadExchangeStreamCaptureMode, &mode_); }
  ~RelaxedCapture() { DRIVER(cuThreadExchangeStreamCaptureMode)(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// D = epilogue(A B + C), where C has D's layout; and the algorithms that the library proposes.
class Gemm {
 public:
  Gemm(const std::string& library, int device, int compute_type, const Attributes& operation,
       const Attributes& preferences, const std::array<Layout, 3>& layouts)
      : cublas_(library), gpu_(device) {
    ContextGuard guard(gpu_);
    RelaxedCapture relaxed;
    static std::map<int, void*> handles;  // guarded by the GIL
    if (!handles[device]) cublas_.call("cublasLtCreate", &handles[device]);
    handle_ = handles[device];
    operation_ = cublas_.make("cublasLtMatmulDesc", operation, compute_type, float32);
    for (int i = 0; i < 3; ++i) {
      const auto& [type, rows, columns, attributes] = layouts[i];
      layouts_[i] = cublas_.make("cublasLtMatrixLayout", attributes, type, rows, columns, rows);
    }
    const auto wishes = cublas_.make("cublasLtMatmulPreference", preferences);
    int found;
    cublas_.call("cublasLtMatmulAlgoGetHeuristic", handle_, operation_.get(), layouts_[0].get(),
                 layouts_[1].get(), layouts_[2].get(), layouts_[2].get(), wishes.get(),
                 int(proposals_.size()), proposals_.data(), &found);
    proposals_.resize(found);
  }

  // For each algorithm, best guess first.
  std::vector<size_t> workspace_bytes() const {
    std::vector<size_t> sizes;
    for (const Proposal& each : proposals_) sizes.push_back(each.workspace_bytes);
    return sizes;
  }

  // Adds an algorithm that differs from another in these attributes, if the library can run it.
  void add_variant(size_t rank, const Attributes& changes, size_t max_workspace_bytes) {
    Proposal variant = proposals_.at(rank), checked{};
    ContextGuard guard(gpu_);
    RelaxedCapture relaxed;
    try {
      for (const auto& [number, value] : changes) {
        cublas_.call("cublasLtMatmulAlgoConfigSetAttribute", variant.algorithm, number,
                     value.data(), value.size());
      }
      cublas_.call("cublasLtMatmulAlgoCheck", handle_, operation_.get(), layouts_[0].get(),
                   layouts_[1].get(), layouts_[2].get(), layouts_[2].get(), variant.algorithm,
                   &checked);
    } catch (const std::runtime_error&) {
      return;
    }
    variant.workspace_bytes = checked.workspace_bytes;
    if (variant.workspace_bytes <= max_workspace_bytes) proposals_.push_back(variant);
  }

  // For each algorithm, the values of these attributes, which have at most 64 bits.
  std::vector<std::vector<uint64_t>> identities(const std::vector<int>& attributes) const {
    constexpr auto get = "cublasLtMatmulAlgoConfigGetAttribute";
    std::vector<std::vector<uint64_t>> found;
    for (const Proposal& each : proposals_) {
      auto& values = found.emplace_back();
      for (const int attribute : attributes) {
        size_t size;
        cublas_.call(get, each.algorithm, attribute, static_cast<void*>(nullptr), size_t(0), &size);
        if (size > sizeof(uint64_t)) throw std::runtime_error("an attribute is too large");
        cublas_.call(get, each.algorithm, attribute, &values.emplace_back(), size, &size);
      }
    }
    return found;
  }

  // The operands are A, B, C or 0, the bias or 0, and D.
  void run(size_t rank, const std::array<uint64_t, 5>& operands, uint64_t workspace,
           uint64_t stream) {
    const auto [a, b, c, bias, d] = operands;
    const Proposal& chosen = proposals_.at(rank);
    const float alpha = 1.f, beta = c ? 1.f : 0.f;
    ContextGuard guard(gpu_);
    std::lock_guard lock(mutex_);  // the bias's address is part of the operation
    if (bias)
      cublas_.call("cublasLtMatmulDescSetAttribute", operation_.get(), bias_pointer, &operands[3],
                   sizeof bias);
    cublas_.call("cublasLtMatmul", handle_, operation_.get(), &alpha, a, layouts_[0].get(), b,
                 layouts_[1].get(), &beta, c ? c : d, layouts_[2].get(), d, layouts_[2].get(),
                 chosen.algorithm, workspace, chosen.workspace_bytes, stream);
  }

 private:
  static constexpr int float32 = 0;       // CUDA_R_32F
  static constexpr int bias_pointer = 8;  // CUBLASLT_MATMUL_DESC_BIAS_POINTER

  struct Proposal {  // cublasLtMatmulHeuristicResult_t
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
  };

  Cublas cublas_;
  Gpu gpu_;
  void* handle_;
  std::shared_ptr<void> operation_, layouts_[3];
  std::vector<Proposal> proposals_ = std::vector<Proposal>(8);
  std::mutex mutex_;
};

}  // namespace
