// The NVIDIA driver, opened on first use, so that the runtime also imports where there is no GPU.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace {

void* driver_symbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("the NVIDIA driver (libcuda.so.1) was not found");
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name);
  return symbol;
}

// cuda.h renames some functions to their versioned symbols, so the name is expanded, then quoted.
#define QUOTE(name) #name
#define DRIVER(name)                                                                      \
  ([] {                                                                                   \
    static auto function = reinterpret_cast<decltype(&name)>(driver_symbol(QUOTE(name))); \
    return function;                                                                      \
  }())
#define CALL(name, ...) check(DRIVER(name)(__VA_ARGS__), #name)

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* message = "unknown error";
  DRIVER(cuGetErrorString)(result, &message);
  throw std::runtime_error(std::string(call) + " failed: " + message);
}

// A device, and the context that torch uses for it by default. That lives as long as the process.
struct Gpu {
  CUdevice device;
  CUcontext primary;

  explicit Gpu(int ordinal) {
    CALL(cuDeviceGet, &device, ordinal);
    CALL(cuDevicePrimaryCtxRetain, &primary, device);
  }
};

// The calling thread may have another device current or, if autograd made it, none. A context of
// the right device stays current, because a green one confines the work to its multiprocessors.
class ContextGuard {
 public:
  explicit ContextGuard(const Gpu& gpu) {
    CUcontext current;
    CALL(cuCtxGetCurrent, &current);
    CUdevice device = gpu.device;
    if (current && current != gpu.primary) CALL(cuCtxGetDevice, &device);
    pushed_ = !current || device != gpu.device;
    if (pushed_) CALL(cuCtxPushCurrent, gpu.primary);
  }
  ~ContextGuard() {
    CUcontext popped;
    if (pushed_) DRIVER(cuCtxPopCurrent)(&popped);
  }

 private:
  bool pushed_;
};

}  // namespace
