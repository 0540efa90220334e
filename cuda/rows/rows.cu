// Adds up the sums that the members of each row's team have left. rows.cuh tells who owns what.
#include "rows/rows.cuh"

template <class Config>
struct Addition {
  using Index = typename Config::Index;
  struct Arguments : RowArguments<Index> {
    const float* partials;
  };
  template <int>
  struct Item {
    float value;
  };

  const float* partials;

  __device__ Addition(const Arguments& arguments, Index) : partials(arguments.partials) {}
  __device__ void load(Item<1>& item, Index place) const { item.value = partials[place]; }
  __device__ float visit(const Item<1>& item, Index) const { return item.value; }
  __device__ void end_row(Index) const {}
};

namespace kernels {

template <class Config>
using rows_total = Rows<Config, Addition<Config>>;

}  // namespace kernels
