// Nearest upsampling by whole factors.
//
// A thread owns vectors of the small tensor, and all of their copies in the large one. It writes
// those forward, and adds them up backward, so each tensor crosses memory once. A vector holds
// channels; or it holds neighbours in a row, and then `spreads` over `wider` vectors.
#include "common/vector.cuh"

template <class Config>
struct Copies {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  using Data = Vector<Element, Config::vector>;

  // The sizes are those of the small tensor, in vectors.
  struct Arguments {
    const Element *x, *grad_y;
    Element *y, *grad_x;
    Index vectors, height, width, inner;
  };

  __device__ static Index own(int turn) {
    return (Index(blockIdx.x) * Config::unroll + turn) * Config::threads + threadIdx.x;
  }

  // The element of a small vector that this one of its k-th copy in a row repeats.
  __device__ static int source(int k, int element) {
    return Config::spreads ? (k * Config::vector + element) / Config::wider : element;
  }

  // Calls visit(k, place) for each copy of the vector.
  template <class Visit>
  __device__ static void each(const Arguments& sizes, Index vector, Visit visit) {
    const Index pixel = vector / sizes.inner, row = pixel / sizes.width, plane = row / sizes.height;
    const Index pitch = sizes.width * sizes.inner * Config::wider;
    const Index first_row = (plane * (Config::deeper - 1) * sizes.height + row) * Config::higher;
    const Index first = first_row * pitch +
                        (pixel - row * sizes.width) * Config::wider * sizes.inner +
                        (vector - pixel * sizes.inner);
#pragma unroll 4
    for (int i = 0; i < Config::deeper * Config::higher; ++i) {
      const Index rows = i / Config::higher * sizes.height * Config::higher + i % Config::higher;
#pragma unroll 8
      for (int k = 0; k < Config::wider; ++k) visit(k, first + rows * pitch + k * sizes.inner);
    }
  }
};

namespace kernels {

template <class Config>
struct upsample_forward : Copies<Config> {
  using Base = Copies<Config>;
  using typename Base::Data, typename Base::Element;

  __device__ static void run(const typename Base::Arguments& arguments) {
    Data loaded[Config::unroll];
#pragma unroll
    for (int turn = 0; turn < Config::unroll; ++turn) {
      if (Base::own(turn) < arguments.vectors)
        loaded[turn] = Data::template load<false>(arguments.x, Base::own(turn));
    }
#pragma unroll
    for (int turn = 0; turn < Config::unroll; ++turn) {
      if (Base::own(turn) >= arguments.vectors) return;
      Base::each(arguments, Base::own(turn), [&](int k, auto place) {
        Data copy;
#pragma unroll
        for (int i = 0; i < Config::vector; ++i) {
          reinterpret_cast<Element*>(&copy)[i] =
              reinterpret_cast<const Element*>(&loaded[turn])[Base::source(k, i)];
        }
        copy.template store<false>(arguments.y, place);
      });
    }
  }
};

template <class Config>
struct upsample_backward : Copies<Config> {
  using Base = Copies<Config>;
  using typename Base::Data;

  __device__ static void run(const typename Base::Arguments& arguments) {
    float sums[Config::unroll][Config::vector] = {};
#pragma unroll
    for (int turn = 0; turn < Config::unroll; ++turn) {
      Base::each(arguments, min(Base::own(turn), arguments.vectors - 1), [&](int k, auto place) {
        const Data copy = Data::template load<false>(arguments.grad_y, place);
#pragma unroll
        for (int i = 0; i < Config::vector; ++i) sums[turn][Base::source(k, i)] += copy[i];
      });
    }
#pragma unroll
    for (int turn = 0; turn < Config::unroll; ++turn) {
      if (Base::own(turn) < arguments.vectors)
        Data::pack(sums[turn]).template store<false>(arguments.grad_x, Base::own(turn));
    }
  }
};

}  // namespace kernels
