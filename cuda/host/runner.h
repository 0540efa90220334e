// Work for the GPU that needs nothing but addresses: a plan's launches, or a matrix product.
#pragma once

#include <cstdint>
#include <vector>

namespace hybridops {

struct Runner {
  virtual ~Runner() = default;
  // An absent operand has the address 0.
  virtual void run(const uint64_t* operands, size_t count, const std::vector<float>& scalars,
                   uint64_t workspace, uint64_t stream) = 0;
};

}  // namespace hybridops
