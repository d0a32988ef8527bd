// For each token: the sines once, then each head through two small float arrays, one for each member of the pairs.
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

// What does not change from token to token, made contiguous and float.
struct Constants {
  float frequencies[kMaxPairs];
  int32_t axes[2][kMaxPairs];
  float norms[2][kMaxHeadDim];  // of q and of k
};

PRELAYER_INLINE void fill_angles(const Rotation& r, const Constants& constants, int64_t batch, int64_t token,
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
  for (; c + kLanes <= count; c += kLanes) {
    for (int i = 0; i < kLanes; ++i) sums[i] += x[c + i].widen() * x[c + i].widen();
  }
  for (; c < count; ++c) total += x[c].widen() * x[c].widen();
  for (const float sum : sums) total += sum;
  return 1 / std::sqrt(total / count + eps);
}

// `value(c)` is channel c of the input. All that turn are read before any is written.
template <typename T, typename Value>
PRELAYER_INLINE void turn_pairs(const Rotation& r, const Angles& angles, Value value, T* out) {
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

// `in` and `out` are contiguous, and are the same or apart.
template <typename T>
PRELAYER_INLINE void rotate_head(const Rotation& r, const Angles& angles, const float* norm, const T* in, T* out) {
  const int head_dim = r.head_dim, offset = r.offset, tail = offset + 2 * r.num_pairs;
  if (norm == nullptr) {
    turn_pairs(r, angles, [in](int c) { return in[c].widen(); }, out);
    if (in == out || tail - offset == head_dim) return;
    std::copy(in, in + offset, out);
    std::copy(in + tail, in + head_dim, out + tail);
    return;
  }
  const float factor = inverse_rms(in, head_dim, r.eps);
  const auto normed = [=](int c) { return in[c].widen() * (factor * norm[c]); };
  turn_pairs(r, angles, normed, out);
  for (int c = 0; c < offset; ++c) out[c] = T::round(normed(c));
  for (int c = tail; c < head_dim; ++c) out[c] = T::round(normed(c));
}

template <typename T>
PRELAYER_VECTORISED void rotate_tokens(const Rotation& r, const Constants& constants, int64_t begin, int64_t end) {
  Angles angles;
  T gathered[kMaxHeadDim];  // for heads whose channels are strided
  for (int64_t i = begin; i < end; ++i) {
    const int64_t batch = i / r.num_tokens, token = i % r.num_tokens;
    fill_angles(r, constants, batch, token, angles);
    for (const int which : {0, 1}) {
      const Operand& operand = which == 0 ? r.q : r.k;
      const float* norm = operand.norm ? constants.norms[which] : nullptr;
      const int64_t in_stride = operand.in.channel_stride, out_stride = operand.out.channel_stride;
      const bool strided = in_stride != sizeof(T) || out_stride != sizeof(T);
      for (int head = 0; head < operand.num_heads; ++head) {
        const char* in = operand.in.head(batch, token, head);
        char* out = operand.out.head(batch, token, head);
        for (int c = 0; strided && c < r.head_dim; ++c) memcpy(gathered + c, in + c * in_stride, sizeof(T));
        rotate_head(r, angles, norm, strided ? gathered : reinterpret_cast<const T*>(in),
                    strided ? gathered : reinterpret_cast<T*>(out));
        for (int c = 0; strided && c < r.head_dim; ++c) memcpy(out + c * out_stride, gathered + c, sizeof(T));
      }
    }
    if (const int64_t row = r.write.slots[i]; row >= 0) store_token(r, batch, token, row);
  }
}

void widen_norm(const Rotation& r, const Operand& operand, float* out) {
  if (operand.norm == nullptr) return;
  with_float_type(operand.norm_dtype, [&]<typename T>(T) {
    for (int c = 0; c < r.head_dim; ++c)
      out[c] = r.norm_offset + reinterpret_cast<const T*>(operand.norm + c * operand.norm_stride)->widen();
  });
}

}  // namespace

void run(const Rotation& r) {
  validate(r.write.slots);
  Constants constants;
  for (int j = 0; j < r.num_pairs; ++j) {
    constants.frequencies[j] = r.frequency(j);
    for (int member = 0; member <= r.two_angles; ++member) {
      const int32_t axis = constants.axes[member][j] = r.axis(member, j);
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
