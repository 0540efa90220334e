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

// Torch's context for a device. It lives as long as the process.
CUcontext primary_context(int ordinal) {
  CUdevice device;
  CUcontext context;
  CALL(cuDeviceGet, &device, ordinal);
  CALL(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

// The calling thread may have another device current or, if autograd made it, none.
class ContextGuard {
 public:
  explicit ContextGuard(CUcontext context) {
    CUcontext current;
    CALL(cuCtxGetCurrent, &current);
    pushed_ = current != context;
    if (pushed_) CALL(cuCtxPushCurrent, context);
  }
  ~ContextGuard() {
    CUcontext popped;
    if (pushed_) DRIVER(cuCtxPopCurrent)(&popped);
  }

 private:
  bool pushed_;
};

}  // namespace
