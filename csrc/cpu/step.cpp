#include "../step.h"

#include <algorithm>

#include "floats.h"
#include "parallel.h"
#include "writes.h"

namespace prelayer::cpu {
namespace {

// Less work than this is not worth waking a thread for.
constexpr int64_t kBytesPerThread = 64 * 1024;
constexpr int64_t kPositionsPerThread = 2048;
constexpr int32_t kTokensAhead = 4;
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kLineBytes = 64;

template <typename T>
PRELAYER_VECTORISED void scale_row(T* __restrict to, const T* __restrict from, int32_t count, float scale) {
  for (int32_t i = 0; i < count; ++i) to[i] = T::round(from[i].widen() * scale);
}

// Looked-up rows lie where the processor cannot foresee, so each copy asks for `ahead`, a later token's row. Of a long
// row it touches only each page, which starts the hardware's own prefetch there; asking for every line is slower.
PRELAYER_VECTORISED void copy_row(char* to, const char* from, int64_t count, const char* ahead) {
  const bool overlaps = std::abs(reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from)) < count;
  int64_t done = 0;
  if (count < kPageBytes && !overlaps) {  // where memmove may run backwards, against every prefetch
    for (; done + kLineBytes <= count; done += kLineBytes) {
      __builtin_prefetch(ahead + done, 0, 2);
      memcpy(to + done, from + done, kLineBytes);
    }
  } else {
    for (int64_t at = 0; at < count; at += kPageBytes) __builtin_prefetch(ahead + at, 0, 2);
  }
  __builtin_prefetch(ahead + count - 1, 0, 2);
  if (done < count) memmove(to + done, from + done, count - done);
}

template <typename T>
void write_row(const Step& step, int32_t token, RowSource source, const char* ahead) {
  char* to = step.embeds.row(token);
  const int64_t to_stride = step.embeds.column_stride;
  const int64_t from_stride = source.from_weight ? step.weight.column_stride : sizeof(T);
  const bool scaled = source.from_weight && step.embed_scale != 1.0f;

  if (to_stride != sizeof(T) || from_stride != sizeof(T)) {
    for (int64_t i = 0; i < step.hidden; ++i) {
      const T value = source.data ? *reinterpret_cast<const T*>(source.data + i * from_stride) : T{};
      *reinterpret_cast<T*>(to + i * to_stride) = scaled ? T::round(value.widen() * step.embed_scale) : value;
    }
  } else if (source.data == nullptr) {
    memset(to, 0, step.hidden * sizeof(T));
  } else if (scaled) {
    scale_row(reinterpret_cast<T*>(to), reinterpret_cast<const T*>(source.data), step.hidden, step.embed_scale);
  } else {
    copy_row(to, source.data, step.hidden * sizeof(T), ahead ? ahead : source.data);
  }
}

template <Op op>
void run_tokens(const Step& step, int32_t begin, int32_t end) {
  // The offsets have been validated, so one search finds the first token's request and the others follow it.
  const Batch& batch = step.batch;
  int32_t next = last_at_most(batch.num_reqs, begin, [&batch](int32_t b) { return batch.query_start_loc[b]; });
  Request request;
  for (int32_t token = begin; token < end; ++token) {
    while (!request.covers(token) && next < batch.num_reqs) request = batch[next++];
    if (!request.covers(token)) request = {};
    const int64_t id = op == Op::kPrepareInputs ? step.input_ids[token] : -1;
    if constexpr (op != Op::kOverlayEmbeds) write_position<op>(step, request, token, id);
    if constexpr (writes_rows(op)) {
      RowSource source;
      if (step.batch.has_slot(request.slot)) source = row_source(step, request, token, step.look_up(id));
      if (op == Op::kOverlayEmbeds && source.data == nullptr) continue;
      const bool looks_ahead = source.from_weight && token < end - kTokensAhead;
      const char* ahead = looks_ahead ? step.look_up(step.input_ids[token + kTokensAhead]) : nullptr;
      with_float_type(step.embeds.dtype, [&](auto type) { write_row<decltype(type)>(step, token, source, ahead); });
    }
  }
}

}  // namespace

template <Op op>
void run(const StepOf<op>& step) {
  const std::shared_lock lock(tables_mutex());
  validate<op>(step);
  const Batch& batch = step.batch;
  // Only the fused step writes to padding.
  const int64_t count = op == Op::kPrepareInputs ? batch.num_tokens : batch.query_start_loc[batch.num_reqs];
  int64_t grain = kPositionsPerThread;
  if constexpr (writes_rows(op)) {
    grain = std::max<int64_t>(1, kBytesPerThread / (int64_t{step.hidden} * element_size(step.embeds.dtype)));
  }
  parallel_for(count, grain, [&step](int64_t begin, int64_t end) {
    run_tokens<op>(step, static_cast<int32_t>(begin), static_cast<int32_t>(end));
  });
}

template void run(const StepOf<Op::kPrepareInputs>&);
template void run(const StepOf<Op::kPreparePositions>&);
template void run(const StepOf<Op::kOverlayEmbeds>&);
template void run(const StepOf<Op::kDensePositions>&);

}  // namespace prelayer::cpu
