// Between the contiguous and the channels-last layout: each sample is a matrix to transpose.
//
// A block takes one tile through shared memory, so that it both reads and writes along rows.
// Memory is crossed twice.
#include "common/vector.cuh"

namespace kernels {

template <class Config>
struct layout_transpose {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  struct Arguments {
    const Element* x;
    Element* y;
    Index rows, columns;
  };

  // Calls visit(turn, row, column, offset) for the thread's vectors of one tile of a matrix.
  template <int tile_rows, int tile_columns, int vector, class Visit>
  __device__ static void each_vector(Index sample, Index rows, Index columns, Index top, Index left,
                                     Visit visit) {
#pragma unroll
    for (int turn = 0; turn < tile_rows * tile_columns / vector / Config::threads; ++turn) {
      const int place = (turn * Config::threads + threadIdx.x) * vector;
      const int row = place / tile_columns, column = place % tile_columns;
      if (top + row < rows && left + column < columns) {
        visit(turn, row, column, ((sample * rows + top + row) * columns + left + column) / vector);
      }
    }
  }

  __device__ static void run(const Arguments& arguments) {
    constexpr int height = Config::tile_rows, width = Config::tile_columns;
    constexpr int reading = Config::read_vector, writing = Config::write_vector;
    // One word of padding spreads a column over the banks.
    __shared__ Element tile[height][width + 4 / sizeof(Element)];
    const Index rows = arguments.rows, columns = arguments.columns;
    const Index across = (columns + width - 1) / width, down = (rows + height - 1) / height;
    const Index sample = blockIdx.x / across / down;
    const Index top = blockIdx.x / across % down * height, left = blockIdx.x % across * width;

    Vector<Element, reading> loaded[height * width / reading / Config::threads];
    each_vector<height, width, reading>(
        sample, rows, columns, top, left, [&](int turn, int, int, Index offset) {
          loaded[turn] = Vector<Element, reading>::template load<true>(arguments.x, offset);
        });
    each_vector<height, width, reading>(
        sample, rows, columns, top, left, [&](int turn, int row, int column, Index) {
#pragma unroll
          for (int i = 0; i < reading; ++i) {
            tile[row][column + i] = reinterpret_cast<const Element*>(&loaded[turn])[i];
          }
        });
    __syncthreads();
    each_vector<width, height, writing>(
        sample, columns, rows, left, top, [&](int, int column, int row, Index offset) {
          Vector<Element, writing> gathered;
#pragma unroll
          for (int i = 0; i < writing; ++i) {
            reinterpret_cast<Element*>(&gathered)[i] = tile[row + i][column];
          }
          gathered.template store<false>(arguments.y, offset);
        });
  }
};

}  // namespace kernels
