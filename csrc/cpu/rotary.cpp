// For each token: the sines once, then each head. The usual layouts in 16 bits go a couple of channels at a time, and
// the others through two small float arrays, one for each member of the pairs.
#include <algorithm>

#include "cache.h"
#include "pairs.h"
#include "parallel.h"

namespace prelayer::cpu {
namespace {

bool goes_by_couples(const Rotation& r) {
  return r.dtype != DType::kFloat32 && r.reads_adjacent == r.writes_adjacent && !r.two_angles &&
         (r.reads_adjacent || r.num_pairs % 2 == 0) && r.offset % 2 == 0;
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
    if (const int64_t row = r.write.slots.at(batch, token); r.write.slots.is_row(row))
      store_token(r, batch, token, row);
  }
}

}  // namespace

void run(const Rotation& r) {
  validate(r.write.slots, r.num_batches);
  const Constants constants = constants_of(r, goes_by_couples(r));
  parallel_for(int64_t{r.num_batches} * r.num_tokens, tokens_per_thread(r), [&](int64_t begin, int64_t end) {
    with_float_type(r.dtype, [&]<typename T>(T) { rotate_tokens<T>(r, constants, begin, end); });
  });
}

}  // namespace prelayer::cpu
