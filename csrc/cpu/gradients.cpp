// The gradients of a norm and a rotation. A part is a run of tokens, whose length does not depend on the threads.
#include <algorithm>

#include "pairs.h"
#include "parallel.h"

namespace prelayer::cpu {
namespace {

constexpr int kLanes = 16;  // sums that do not wait for each other

template <typename T>
PRELAYER_INLINE void gather(const char* from, int64_t stride, int count, Float32* to) {
  const auto copy = [&](int64_t step) {
    for (int c = 0; c < count; ++c) to[c] = {reinterpret_cast<const T*>(from + c * step)->widen()};
  };
  stride == sizeof(T) ? copy(sizeof(T)) : copy(stride);  // the first vectorises
}

template <typename T>
PRELAYER_INLINE void scatter(const Float32* from, int count, char* to, int64_t stride) {
  const auto copy = [&](int64_t step) {
    for (int c = 0; c < count; ++c) *reinterpret_cast<T*>(to + c * step) = T::round(from[c].value);
  };
  stride == sizeof(T) ? copy(sizeof(T)) : copy(stride);
}

// Turns `g` from the gradient of the norm's result into that of x, and adds to the weights' `sums`.
PRELAYER_INLINE void through_norm(const Layout& r, const float* weights, const Float32* x, Float32* g, float* sums) {
  const float factor = inverse_rms(x, r.head_dim, r.eps);
  float dots[kLanes] = {}, dot = 0;
  int c = 0;
  for (; c + kLanes <= r.head_dim; c += kLanes) {
    PRELAYER_INDEPENDENT
    for (int i = 0; i < kLanes; ++i) dots[i] += g[c + i].value * x[c + i].value * weights[c + i];
  }
  for (; c < r.head_dim; ++c) dot += g[c].value * x[c].value * weights[c];
  for (const float lane : dots) dot += lane;
  const float pull = dot / r.head_dim * factor * factor;
  PRELAYER_INDEPENDENT
  for (c = 0; c < r.head_dim; ++c) {
    sums[c] += g[c].value * x[c].value * factor;
    g[c].value = factor * (g[c].value * weights[c] - x[c].value * pull);
  }
}

template <typename T>
PRELAYER_VECTORISED void run_heads(const Layout r, const Operand operand, const Heads input, const Angles& angles,
                                   const Norm& norm, Token token, float* sums) {
  Float32 g[kMaxHeadDim], x[kMaxHeadDim];
  for (int head = 0; head < operand.num_heads; ++head) {
    gather<T>(operand.in.head(token.batch, token.index, head), operand.in.channel_stride, r.head_dim, g);
    turn_pairs(r, angles, [&g](int c) { return g[c].value; }, g);
    if (operand.norm) {
      gather<T>(input.head(token.batch, token.index, head), input.channel_stride, r.head_dim, x);
      through_norm(r, norm.all, x, g, sums);
    }
    scatter<T>(g, r.head_dim, operand.out.head(token.batch, token.index, head), operand.out.channel_stride);
  }
}

}  // namespace

void run(const NormGradients& work) {
  const Rotation& r = work.r;
  const Operand* operands[] = {&r.q, &r.k};
  const Constants constants = constants_of(r, false);
  const int64_t num_tokens = int64_t{r.num_batches} * r.num_tokens;
  const int64_t length = std::max(tokens_per_thread(r), (num_tokens + work.num_parts - 1) / work.num_parts);
  const int64_t num_parts = (num_tokens + length - 1) / length;
  const auto sums = [&](int64_t part, int which) { return work.parts + (2 * part + which) * r.head_dim; };

  parallel_for(num_parts, 1, [&](int64_t begin, int64_t end) {
    Angles angles;
    std::fill(sums(begin, 0), sums(end, 0), 0.0f);
    for (int64_t i = begin * length; i < std::min(end * length, num_tokens); ++i) {
      const Token token{static_cast<uint32_t>(i / r.num_tokens), static_cast<uint32_t>(i % r.num_tokens)};
      fill_angles(r, constants, token.batch, token.index, angles);
      for (const int which : {0, 1}) {
        with_float_type(r.dtype, [&]<typename T>(T) {
          run_heads<T>(constants.layout, *operands[which], work.inputs[which], angles, constants.norms[which], token,
                       sums(i / length, which));
        });
      }
    }
  });

  for (const int which : {0, 1}) {
    for (int c = 0; work.weights[which] && c < r.head_dim; ++c) {
      double total = 0;
      for (int64_t part = 0; part < num_parts; ++part) total += sums(part, which)[c];
      with_float_type(operands[which]->norm_dtype, [&]<typename T>(T) {
        reinterpret_cast<T*>(work.weights[which])[c] = T::round(static_cast<float>(total));
      });
    }
  }
}

}  // namespace prelayer::cpu
