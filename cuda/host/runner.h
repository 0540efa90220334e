// Work for the GPU that needs nothing but addresses: a plan's launches, or a matrix product.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hybridops {

struct Runner {
  virtual ~Runner() = default;
  // An absent operand has the address 0.
  virtual void run(const uint64_t* operands, size_t count, const float* scalars,
                   size_t scalar_count, uint64_t workspace, uint64_t stream) = 0;
};

}  // namespace hybridops
