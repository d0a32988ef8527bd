// For each token: the sines once, then each head. The usual layouts in 16 bits go a couple of channels at a time, and
// the others through two small float arrays, one for each member of the pairs.
#include "../rotary.h"

#include <algorithm>
#include <cmath>

#include "../message.h"
#include "cache.h"
#include "floats.h"
#include "parallel.h"

namespace prelayer::cpu {
namespace {

constexpr int kMaxPairs = kMaxHeadDim / 2;
constexpr int64_t kElementsPerThread = 64 * 1024;  // less is not worth waking a thread for

struct Angles {
  alignas(64) float cos[2][kMaxPairs];
  alignas(64) float sin[2][kMaxPairs];
};

struct Layout {
  int32_t head_dim, num_pairs, offset;
  float eps;
  bool reads_adjacent, writes_adjacent, two_angles;
  bool by_couples;  // for halves, pairs are then listed even ones first
};

Layout layout_of(const Rotation& r) {
  const bool by_couples = r.dtype != DType::kFloat32 && r.reads_adjacent == r.writes_adjacent && !r.two_angles &&
                          (r.reads_adjacent || r.num_pairs % 2 == 0) && r.offset % 2 == 0;
  return {r.head_dim, r.num_pairs, r.offset, r.eps, r.reads_adjacent, r.writes_adjacent, r.two_angles, by_couples};
}

struct Norm {
  float all[kMaxHeadDim];
  float even[kMaxPairs];
  float odd[kMaxPairs];
};

// What does not change from token to token, made contiguous and float.
struct Constants {
  Layout layout;
  float frequencies[kMaxPairs];
  int32_t axes[2][kMaxPairs];
  Norm norms[2];  // of q and of k
};

PRELAYER_VECTORISED void fill_angles(const Rotation& r, const Constants& constants, int64_t batch, int64_t token,
                                     Angles& angles) {
  float positions[kMaxDims];
  for (int axis = 0; axis < r.num_dims; ++axis) positions[axis] = r.position(batch, token, axis);
  const int count = r.num_pairs;
  const float scale = r.scale, sine_scale = r.sine_scale();
  for (int member = 0; member <= r.two_angles; ++member) {
    float* __restrict cos = angles.cos[member];
    float* __restrict sin = angles.sin[r.sine_row(member)];
    for (int j = 0; j < count; ++j) cos[j] = positions[constants.axes[member][j]] * constants.frequencies[j];
    for (int j = 0; j < count; ++j) {
      const CosSin turn = cos_sin(cos[j]);
      cos[j] = turn.cos * scale, sin[j] = turn.sin * sine_scale;
    }
  }
}

template <typename T>
PRELAYER_INLINE float inverse_rms(const T* x, int count, float eps) {
  constexpr int kLanes = 16;  // sums that do not wait for each other
  float sums[kLanes] = {}, total = 0;
  int c = 0;
  for (; c + 2 * kLanes <= count; c += 2 * kLanes) {
    PRELAYER_INDEPENDENT
    for (int i = 0; i < kLanes; ++i) {
      const auto [even, odd] = Couple::load(x + c + 2 * i);
      sums[i] += even * even + odd * odd;
    }
  }
  for (; c < count; ++c) total += x[c].widen() * x[c].widen();
  float quarters[4];
  for (int i = 0; i < 4; ++i) quarters[i] = (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]);
  total += (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
  return 1 / std::sqrt(total / count + eps);
}

// `value(c)` is channel c of the input. All that turn are read before any is written.
template <typename T, typename Value>
PRELAYER_INLINE void turn_pairs(const Layout& r, const Angles& angles, Value value, T* out) {
  const int count = r.num_pairs, offset = r.offset;
  alignas(64) float a[kMaxPairs], b[kMaxPairs];
  if (r.reads_adjacent) {
    for (int j = 0; j < count; ++j) a[j] = value(offset + 2 * j), b[j] = value(offset + 2 * j + 1);
  } else {
    for (int j = 0; j < count; ++j) a[j] = value(offset + j), b[j] = value(offset + count + j);
  }
  const float *cos2 = angles.cos[r.two_angles], *sin2 = angles.sin[r.two_angles];
  const auto first = [&](int j) { return T::round(a[j] * angles.cos[0][j] - b[j] * angles.sin[0][j]); };
  const auto second = [&](int j) { return T::round(b[j] * cos2[j] + a[j] * sin2[j]); };
  T* __restrict turned = out + offset;
  if (r.writes_adjacent) {
    for (int j = 0; j < count; ++j) turned[2 * j] = first(j), turned[2 * j + 1] = second(j);
  } else {
    for (int j = 0; j < count; ++j) turned[j] = first(j);
    for (int j = 0; j < count; ++j) turned[count + j] = second(j);
  }
}

// `value(i)` is couple i of the input.
template <typename T, typename Value>
PRELAYER_INLINE void turn_couples(const Layout& r, const Angles& angles, Value value, T* out) {
  const int count = r.num_pairs, half = count / 2, first = r.offset / 2;
  const float *cos = angles.cos[0], *sin = angles.sin[0];
  out += r.offset;
  if (r.reads_adjacent) {
    PRELAYER_INDEPENDENT
    for (int j = 0; j < count; ++j) {
      const auto [a, b] = value(first + j);
      Couple{a * cos[j] - b * sin[j], b * cos[j] + a * sin[j]}.store(out + 2 * j);
    }
    return;
  }
  PRELAYER_INDEPENDENT
  for (int j = 0; j < half; ++j) {
    const Couple a = value(first + j), b = value(first + half + j), c{cos[j], cos[half + j]}, s{sin[j], sin[half + j]};
    Couple{a.even * c.even - b.even * s.even, a.odd * c.odd - b.odd * s.odd}.store(out + 2 * j);
    Couple{b.even * c.even + a.even * s.even, b.odd * c.odd + a.odd * s.odd}.store(out + count + 2 * j);
  }
}

// `in` and `out` are contiguous, and are the same or apart.
template <typename T>
PRELAYER_INLINE void rotate_head(const Layout& r, const Angles& angles, const Norm* norm, const T* in, T* out) {
  const bool by_couples = sizeof(T) == 2 && r.by_couples;
  const int head_dim = r.head_dim, offset = r.offset, tail = offset + 2 * r.num_pairs;
  if (norm == nullptr) {
    if (by_couples) {
      turn_couples(r, angles, [in](int i) { return Couple::load(in + 2 * i); }, out);
    } else {
      turn_pairs(r, angles, [in](int c) { return in[c].widen(); }, out);
    }
    if (in == out || tail - offset == head_dim) return;
    std::copy(in, in + offset, out);
    std::copy(in + tail, in + head_dim, out + tail);
    return;
  }
  const float factor = inverse_rms(in, head_dim, r.eps);
  const auto normed = [=](int c) { return in[c].widen() * (factor * norm->all[c]); };
  const auto normed_couple = [=](int i) {
    const auto [even, odd] = Couple::load(in + 2 * i);
    return Couple{even * (factor * norm->even[i]), odd * (factor * norm->odd[i])};
  };
  by_couples ? turn_couples(r, angles, normed_couple, out) : turn_pairs(r, angles, normed, out);
  for (int c = 0; c < offset; ++c) out[c] = T::round(normed(c));
  for (int c = tail; c < head_dim; ++c) out[c] = T::round(normed(c));
}

// `r` and `operand` are copies, which no store can seem to change.
template <typename T>
PRELAYER_VECTORISED void rotate_heads(const Layout r, const Operand operand, const Angles& angles, const Norm* norm,
                                      uint32_t batch, uint32_t token) {
  const int64_t in_stride = operand.in.channel_stride, out_stride = operand.out.channel_stride;
  const bool strided = in_stride != sizeof(T) || out_stride != sizeof(T);
  const char* in = operand.in.head(batch, token, 0);
  char* out = operand.out.head(batch, token, 0);
  T gathered[kMaxHeadDim];
  for (int head = 0; head < operand.num_heads; ++head, in += operand.in.head_stride, out += operand.out.head_stride) {
    for (int c = 0; strided && c < r.head_dim; ++c) memcpy(gathered + c, in + c * in_stride, sizeof(T));
    rotate_head(r, angles, norm, strided ? gathered : reinterpret_cast<const T*>(in),
                strided ? gathered : reinterpret_cast<T*>(out));
    for (int c = 0; strided && c < r.head_dim; ++c) memcpy(out + c * out_stride, gathered + c, sizeof(T));
  }
}

template <typename T>
void rotate_tokens(const Rotation& r, const Constants& constants, int64_t begin, int64_t end) {
  Angles angles;
  for (int64_t i = begin; i < end; ++i) {
    const uint32_t batch = i / r.num_tokens, token = i % r.num_tokens;
    fill_angles(r, constants, batch, token, angles);
    rotate_heads<T>(constants.layout, r.q, angles, r.q.norm ? &constants.norms[0] : nullptr, batch, token);
    rotate_heads<T>(constants.layout, r.k, angles, r.k.norm ? &constants.norms[1] : nullptr, batch, token);
    if (const int64_t row = r.write.slots[i]; r.write.slots.is_row(row)) store_token(r, batch, token, row);
  }
}

void widen_norm(const Rotation& r, const Operand& operand, Norm& out) {
  if (operand.norm == nullptr) return;
  with_float_type(operand.norm_dtype, [&]<typename T>(T) {
    for (int c = 0; c < r.head_dim; ++c) {
      const float weight = reinterpret_cast<const T*>(operand.norm + c * operand.norm_stride)->widen();
      float* const half = c % 2 ? out.odd : out.even;  // GCC 12's UBSan miscompiles a subscript on the choice itself
      out.all[c] = half[c / 2] = r.norm_offset + weight;
    }
  });
}

}  // namespace

void run(const Rotation& r) {
  validate(r.write.slots);
  Constants constants;
  constants.layout = layout_of(r);
  for (int j = 0; j < r.num_pairs; ++j) {
    const int place = constants.layout.by_couples && !r.reads_adjacent ? j % 2 * (r.num_pairs / 2) + j / 2 : j;
    constants.frequencies[place] = r.frequency(j);
    for (int member = 0; member <= r.two_angles; ++member) {
      const int32_t axis = constants.axes[member][place] = r.axis(member, j);
      PRELAYER_REQUIRE(axis >= 0 && axis < r.num_dims, "axes[", member, ", ", j, "] is ", axis, ", but positions has ",
                       r.num_dims, " axes");
    }
  }
  widen_norm(r, r.q, constants.norms[0]);
  widen_norm(r, r.k, constants.norms[1]);

  const int64_t per_token = int64_t{r.q.num_heads + r.k.num_heads} * r.head_dim;
  const int64_t grain = std::max<int64_t>(1, kElementsPerThread / per_token);
  parallel_for(int64_t{r.num_batches} * r.num_tokens, grain, [&](int64_t begin, int64_t end) {
    with_float_type(r.dtype, [&]<typename T>(T) { rotate_tokens<T>(r, constants, begin, end); });
  });
}

}  // namespace prelayer::cpu
