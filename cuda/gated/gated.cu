// value * activation(gate).
//
// A thread owns vectors of the result, and the vectors of both inputs that make them. Every tensor
// crosses memory once. Two `halves` lie in one tensor, and so do their gradients.
#include "common/activation.cuh"

template <class Config>
struct Gated {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  using Data = Vector<Element, Config::vector>;

  // The sizes are in vectors.
  struct Arguments {
    const Element *value, *gate, *grad_y;
    Element *y, *grad_value, *grad_gate;
    Index vectors, length, pitch;
  };

  struct Item {
    Index own, of_value, of_gate;
    Data value, gate, gradient;
  };

  // Calls visit(item) for each of the thread's vectors, once all their loads are on their way.
  template <class Visit>
  __device__ static void each(const Arguments& arguments, Visit visit) {
    const Element* gate = Config::halves ? arguments.value : arguments.gate;
    Item items[Config::unroll];
#pragma unroll
    for (int turn = 0; turn < Config::unroll; ++turn) {
      Item& item = items[turn];
      item.own = (Index(blockIdx.x) * Config::unroll + turn) * Config::threads + threadIdx.x;
      if (item.own >= arguments.vectors) continue;
      const Index place =
          item.own + item.own / arguments.length * (arguments.pitch - arguments.length);
      item.of_value = place + (Config::halves < 0 ? arguments.length : 0);
      item.of_gate = place + (Config::halves > 0 ? arguments.length : 0);
      item.value = Data::template load<false>(arguments.value, item.of_value);
      item.gate = Data::template load<false>(gate, item.of_gate);
      if (arguments.grad_y) item.gradient = Data::template load<false>(arguments.grad_y, item.own);
    }
#pragma unroll
    for (const Item& item : items) {
      if (item.own < arguments.vectors) visit(item);
    }
  }
};

namespace kernels {

template <class Config>
struct gated_forward : Gated<Config> {
  using Base = Gated<Config>;

  __device__ static void run(const typename Base::Arguments& arguments) {
    Base::each(arguments, [&](const auto& item) {
      float y[Config::vector];
#pragma unroll
      for (int i = 0; i < Config::vector; ++i)
        y[i] = item.value[i] * activate<Config::activation>(item.gate[i]);
      Base::Data::pack(y).template store<false>(arguments.y, item.own);
    });
  }
};

template <class Config>
struct gated_backward : Gated<Config> {
  using Base = Gated<Config>;

  __device__ static void run(const typename Base::Arguments& arguments) {
    Base::each(arguments, [&](const auto& item) {
      float of_value[Config::vector], of_gate[Config::vector];
#pragma unroll
      for (int i = 0; i < Config::vector; ++i) {
        const float gate = item.gate[i], gradient = item.gradient[i];
        of_value[i] = gradient * activate<Config::activation>(gate);
        of_gate[i] = backpropagate<Config::activation>(gate, gradient * item.value[i]);
      }
      constexpr bool joined = Config::halves != 0;
      auto* grad_gate = joined ? arguments.grad_value : arguments.grad_gate;
      Base::Data::pack(of_value).template store<false>(arguments.grad_value,
                                                       joined ? item.of_value : item.own);
      Base::Data::pack(of_gate).template store<false>(grad_gate, joined ? item.of_gate : item.own);
    });
  }
};

}  // namespace kernels
