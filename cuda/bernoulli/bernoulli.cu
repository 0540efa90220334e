// Binary cross-entropy from logits, summed over each row. rows.cuh tells who owns what.
//
// Each tensor crosses memory once in either direction. Everything is written in exp(-|x|) and in
// the target's distance from the likelier outcome, so nothing overflows and nothing cancels.
#include "common/activation.cuh"
#include "rows/rows.cuh"

// log(1 + x) for x from 0 to 1, by a minimax fit that is good to one unit in the last place. The
// hardware's logarithm would lose the small terms of a confident model.
__device__ inline float log_one_plus(float x) {
  constexpr float terms[] = {5.36481664e-3f, -3.00657637e-2f, 7.92044923e-2f,
                             -0.137537986f,  0.191536531f,    -0.248571634f,
                             0.33321324f,    -0.499996483f,   1.f};
  float ratio = terms[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) ratio = ratio * x + terms[i];
  return ratio * x;
}

template <class Config>
struct Bernoulli {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  using Target = typename Config::Target;

  struct Arguments : RowArguments<Index> {
    const Element* logits;
    const Target* target;
    const float *grad_loss, *grad_elbo;
    float* grad_kl;
    Element* grad_logits;
    Target* grad_target;
  };
  template <int size>
  struct Item {
    Vector<Element, size> logits;
    Vector<Target, size> target;
  };

  const Arguments& arguments;
  const float grad_elbo, incoming;

  __device__ Bernoulli(const Arguments& arguments, Index row)
      : arguments(arguments),
        grad_elbo(arguments.grad_elbo ? arguments.grad_elbo[row] : 0.f),
        incoming((arguments.grad_loss ? arguments.grad_loss[row] : 0.f) - grad_elbo) {}

  template <int size>
  __device__ void load(Item<size>& item, Index place) const {
    item.logits = Vector<Element, size>::template load<false>(arguments.logits, place);
    item.target = Vector<Target, size>::template load<false>(arguments.target, place);
  }

  template <int size>
  __device__ float visit(const Item<size>& item, Index place) const {
    float sum = 0.f, grad_logits[size], grad_target[size];
#pragma unroll
    for (int i = 0; i < size; ++i) {
      const float logit = item.logits[i], decay = exponential(-fabsf(logit));
      const float miss = (logit > 0.f ? 1.f : 0.f) - item.target[i];
      const float doubt = decay * reciprocal(1.f + decay);
      sum += logit * miss + log_one_plus(decay);
      grad_logits[i] = incoming * (logit > 0.f ? miss - doubt : miss + doubt);
      grad_target[i] = -incoming * logit;
    }
    if (arguments.grad_logits) {
      Vector<Element, size>::pack(grad_logits).template store<false>(arguments.grad_logits, place);
    }
    if (arguments.grad_target) {
      Vector<Target, size>::pack(grad_target).template store<false>(arguments.grad_target, place);
    }
    return sum;
  }

  __device__ void end_row(Index row) const {
    if (arguments.grad_kl) arguments.grad_kl[row] = -grad_elbo;
  }
};

namespace kernels {

// The tensors that an entry point is not given tell the two apart, and the rest is folded away.
template <class Config>
using bernoulli_forward = Rows<Config, Bernoulli<Config>>;
template <class Config>
using bernoulli_backward = Rows<Config, Bernoulli<Config>>;

}  // namespace kernels
