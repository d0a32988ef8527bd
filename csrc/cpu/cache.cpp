#include "cache.h"

#include "../message.h"
#include "floats.h"

namespace prelayer::cpu {
namespace {

// One head on its way to a cache.
struct Transfer {
  const char* from;
  int64_t from_stride;
  char* to;
  int64_t to_stride;
  int32_t count;
};

template <typename From, typename Convert>
PRELAYER_INLINE void convert_head(const Transfer head, Convert convert) {
  using To = decltype(convert(From{}));
  const auto copy = [&](int64_t from_stride, int64_t to_stride) {
    for (int32_t c = 0; c < head.count; ++c) {
      *reinterpret_cast<To*>(head.to + c * to_stride) =
          convert(*reinterpret_cast<const From*>(head.from + c * from_stride));
    }
  };
  const bool contiguous = head.from_stride == sizeof(From) && head.to_stride == sizeof(To);
  contiguous ? copy(sizeof(From), sizeof(To)) : copy(head.from_stride, head.to_stride);  // the first vectorises
}

template <typename T>
PRELAYER_VECTORISED void store_head(const Transfer& head, DType dtype, float scale) {
  if (dtype == DType::kFloat8E4M3) {
    convert_head<T>(head, [scale](T x) { return Float8E4M3::round(x.widen() / scale); });
  } else if (dtype == DType::kFloat8E5M2) {
    convert_head<T>(head, [scale](T x) { return Float8E5M2::round(x.widen() / scale); });
  } else {
    convert_head<T>(head, [](T x) { return x; });
  }
}

}  // namespace

void validate(const Slots& slots, int32_t num_batches) {
  for (int32_t batch = 0; slots.count && batch < num_batches; ++batch) {
    for (uint32_t token = 0; token < slots.count; ++token) {
      if (slots.at(batch, token) < slots.num_rows) continue;
      throw std::out_of_range(message("slots[", num_batches > 1 ? message(batch, ", ") : "", token, "] is ",
                                      slots.at(batch, token), ", but the caches have ", slots.num_rows, " rows"));
    }
  }
}

void store_token(const Rotation& r, uint32_t batch, uint32_t token, uint32_t row) {
  const CacheWrite& write = r.write;
  const auto store = [&](const Heads& heads, const Cache& cache, int32_t width) {
    for (int32_t head = 0; head < r.k.num_heads; ++head) {
      const Transfer transfer{heads.head(batch, token, head), heads.channel_stride, cache.head(row, head),
                              cache.channel_stride, width};
      with_float_type(r.dtype, [&]<typename T>(T) { store_head<T>(transfer, write.dtype, cache.scale(head)); });
    }
  };
  store(r.k.out, write.k_cache, r.head_dim);
  store(write.v, write.v_cache, write.v_dim);
}

}  // namespace prelayer::cpu
