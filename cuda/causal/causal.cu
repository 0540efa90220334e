// A causal depthwise convolution along a sequence, with its bias and activation.
//
// A step whose taps all count takes a path with no tests, so packed sequences cost only the loads
// of their ids, and a careful step at each of their ends.
#include "causal/walk.cuh"
#include "common/totals.cuh"

template <class Config>
struct Forward : Walk<Config> {
  using Base = Walk<Config>;
  using Base::arguments, Base::begin, Base::end, Base::strip, Base::vector;
  using typename Base::Position, typename Base::Values, typename Base::Window;

  template <bool whole>
  __device__ void step(const Window& window, Position first) const {
    Values y[strip];
    unrolled<strip>([&](int i) {
      this->template convolve<whole>(window, i, y[i]);
      activate_all<Config::activation, typename Config::Element>(y[i]);
      if (!whole && !window.is_live(i)) unrolled<vector>([&](int e) { y[i][e] = 0.f; });
    });
    this->store(this->dense(arguments.y), first, y);
  }

  __device__ void walk() const {
    auto next = this->input_at(begin);
    Window window = this->window_before_band();
    for (Position first = begin; first < end; first += strip) {
      const auto input = next;
      if (first + strip < end) next = this->input_at(first + strip);
      window.take(input);
      if (!Config::packed || window.is_whole())
        step<true>(window, first);
      else
        step<false>(window, first);
      window.advance();
    }
  }

  __device__ void run() {
    this->each_band([&] { walk(); });
  }
};

// Each position hands its gradient back to those that it read. The gradient of x is therefore
// complete only `delay` positions later, and a walk goes so far into the next band.
template <class Config>
struct Backward : Walk<Config> {
  using Base = Walk<Config>;
  using Base::arguments, Base::begin, Base::end, Base::reach, Base::strip, Base::vector;
  using Base::width;
  using typename Base::Position, typename Base::Strip, typename Base::Values, typename Base::Window;
  static constexpr int delay = (reach + Base::run - 1) / Base::run * Base::run;

  Values totals[width + 2] = {};  // In the order of the depthwise convolution's partials.
  Values grad_x[delay + strip];

  template <bool whole>
  __device__ void step(const Window& window, const Strip& grad_y, bool is_ours) {
    unrolled<strip>([&](int i) {
      Values g;
      this->template convolve<whole>(window, i, g);
      unrolled<vector>([&](int e) {
        g[e] = backpropagate<Config::activation>(g[e], grad_y(i, e));
        if (whole || (is_ours && window.is_live(i))) totals[width][e] += g[e];
      });
      unrolled<width>([&](int tap) {
        if (!whole && !window.counts(i, tap)) return;
        unrolled<vector>([&](int e) {
          grad_x[delay - reach + i + tap][e] += this->weights[tap][e] * g[e];
          if (whole || is_ours) totals[tap][e] += window.x[i + tap][e] * g[e];
        });
      });
    });
  }

  __device__ void store_before_start(Position first) const {
    unrolled<strip>([&](int i) {
      if (first + i >= 0 || first + i < -reach) return;
      auto* to = this->in_state(arguments.grad_initial, first + i);
      unrolled<vector>([&](int e) { to[e] = narrow<typename Config::Element>(grad_x[i][e]); });
    });
  }

  __device__ void walk() {
    const auto gradients = this->dense(arguments.grad_y);
    auto next = this->input_at(begin);
    Strip next_grad_y = this->load(gradients, begin);
    Window window = this->window_before_band();
    unrolled<delay * vector>([&](int i) { grad_x[i / vector][i % vector] = 0.f; });
    for (Position first = begin; first < end + delay; first += strip) {
      const auto input = next;
      const Strip grad_y = next_grad_y;
      if (first + strip < end + delay) {
        next = this->input_at(first + strip);
        next_grad_y = this->load(gradients, first + strip);
      }
      window.take(input);
      unrolled<strip * vector>([&](int i) { grad_x[delay + i / vector][i % vector] = 0.f; });
      if (first < end && window.is_whole())
        step<true>(window, grad_y, true);
      else
        step<false>(window, grad_y, first < end);
      this->store(this->dense(arguments.grad_x), first - delay, grad_x);
      if (Config::continued && begin == 0 && first < delay) store_before_start(first - delay);
      window.advance();
      unrolled<delay * vector>(
          [&](int i) { grad_x[i / vector][i % vector] = grad_x[strip + i / vector][i % vector]; });
    }
  }

  __device__ void run() {
    this->each_band([&] { walk(); });
    admit_next_launch();
    write_totals<Config>(totals, arguments.partials, this->member, this->channel);
  }
};

template <class Config, class Pass>
struct Direction {
  using Arguments = CausalArguments<Config>;
  __device__ static void run(const Arguments& arguments) { Pass{{arguments}}.run(); }
};

namespace kernels {

template <class Config>
struct causal_forward : Direction<Config, Forward<Config>> {};

template <class Config>
struct causal_backward : Direction<Config, Backward<Config>> {};

}  // namespace kernels
