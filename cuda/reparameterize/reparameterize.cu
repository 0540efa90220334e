// A Gaussian's sample, and its divergence from the standard normal, summed over each row. rows.cuh
// tells who owns what.
//
// Each tensor crosses memory once in either direction. mu and logvar may be `strided`: runs of
// `run` elements, which lie `pitch` apart, as in the halves of one tensor. If they are `joined`,
// their gradients are such halves too.
#include "rows/rows.cuh"

template <class Config>
struct Gaussian {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  using Logvar = typename Config::Logvar;
  using Noise = typename Config::Noise;

  struct Arguments : RowArguments<Index> {
    Index run, pitch;
    const Element *mu, *grad_z;
    const Logvar* logvar;
    const Noise* noise;
    const float* grad_kl;
    Element *z, *grad_mu;
    Logvar* grad_logvar;
    Noise* grad_noise;
  };
  template <int size>
  struct Item {
    Vector<Element, size> mu, grad_z;
    Vector<Logvar, size> logvar;
    Vector<Noise, size> noise;
  };

  const Arguments& arguments;
  const float grad_kl;

  __device__ Gaussian(const Arguments& arguments, Index row)
      : arguments(arguments), grad_kl(arguments.grad_kl ? arguments.grad_kl[row] : 0.f) {}

  template <class T, int size>
  __device__ static void read(Vector<T, size>& vector, const T* tensor, Index place) {
    if (tensor) vector = Vector<T, size>::template load<false>(tensor, place);
  }

  template <class T, int size>
  __device__ static void write(T* tensor, const float (&values)[size], Index place) {
    if (tensor) Vector<T, size>::pack(values).template store<false>(tensor, place);
  }

  template <int size>
  __device__ Index stored(Index place) const {
    const Index run = arguments.run / size;
    return Config::strided ? place / run * (arguments.pitch / size) + place % run : place;
  }

  template <int size>
  __device__ void load(Item<size>& item, Index place) const {
    read(item.mu, arguments.mu, stored<size>(place));
    read(item.logvar, arguments.logvar, stored<size>(place));
    read(item.noise, arguments.noise, place);
    read(item.grad_z, arguments.grad_z, place);
  }

  template <int size>
  __device__ float visit(const Item<size>& item, Index place) const {
    float sum = 0.f, z[size], grad_mu[size], grad_logvar[size], grad_noise[size];
#pragma unroll
    for (int i = 0; i < size; ++i) {
      const float mu = item.mu[i], logvar = item.logvar[i];
      // The variance less one, in a form that does not cancel near the prior.
      const float deviation = expf(0.5f * logvar), excess = expm1f(logvar);
      const float offset = arguments.noise ? deviation * item.noise[i] : 0.f;
      z[i] = mu + offset;
      sum += mu * mu + (excess - logvar);
      // An output that was not used adds nothing, not even zero times infinity.
      grad_mu[i] = arguments.grad_kl ? grad_kl * mu : 0.f;
      grad_logvar[i] = arguments.grad_kl ? 0.5f * grad_kl * excess : 0.f;
      if (arguments.grad_z) {
        grad_mu[i] += item.grad_z[i];
        grad_logvar[i] += 0.5f * item.grad_z[i] * offset;
        grad_noise[i] = item.grad_z[i] * deviation;
      }
    }
    write(arguments.z, z, place);
    if constexpr (Config::joined) {
      write(arguments.grad_mu, grad_mu, stored<size>(place));
      write(arguments.grad_mu + arguments.run, grad_logvar, stored<size>(place));
    } else {
      write(arguments.grad_mu, grad_mu, place);
      write(arguments.grad_logvar, grad_logvar, place);
    }
    write(arguments.grad_noise, grad_noise, place);
    return 0.5f * sum;
  }

  __device__ void end_row(Index) const {}
};

namespace kernels {

template <class Config>
using reparameterize_forward = Rows<Config, Gaussian<Config>>;
template <class Config>
using reparameterize_backward = Rows<Config, Gaussian<Config>>;

}  // namespace kernels
