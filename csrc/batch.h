// A scheduler's ragged batch: which request owns a token, and where in that request it lies.
//
//   token             0   1   2   3   4   5   6   7
//   query_start_loc   0   1               5   5   (6 and 7 are padding)
//   idx_mapping       |7  |2              |-1 |
//
// Nothing here trusts the values in those vectors.
#pragma once

#include "tables.h"

namespace prelayer {

// Leaves room to add a token offset and a delta without overflow.
constexpr int64_t kMaxIndex = int64_t{1} << 62;

struct Request {
  int64_t slot = -1;
  int64_t start = 0;
  int64_t stop = 0;

  PRELAYER_INLINE bool covers(int64_t token) const { return (start <= token) & (token < stop); }
};

struct Batch {
  Indices idx_mapping;
  Indices query_start_loc;
  Indices num_computed_tokens;
  int32_t num_reqs = 0;
  int32_t num_tokens = 0;
  int64_t num_slots = 0;
  bool per_token = false;  // num_computed_tokens is indexed by token, not by slot

  PRELAYER_INLINE Request operator[](int32_t b) const {
    return {idx_mapping[b], query_start_loc[b], query_start_loc[b + 1]};
  }

  PRELAYER_INLINE bool has_slot(int64_t slot) const { return slot >= 0 && slot < num_slots; }

  PRELAYER_INLINE bool offsets_fit(int32_t b, const Request& request) const {
    const bool starts_well = b == 0 ? request.start == 0 : request.start >= 0;
    return starts_well && request.start <= request.stop && request.stop <= num_tokens;
  }

  // Calls blame(slot) for each request that the offsets of request b put in doubt.
  template <typename Blame>
  PRELAYER_INLINE void audit_offsets(int32_t b, Blame blame) const {
    const Request request = (*this)[b];
    if (offsets_fit(b, request)) return;
    blame(request.slot);
    if (request.stop >= request.start) return;
    // Where offsets run backwards, the tokens passed over have no single owner: all who claim one fail too.
    for (int32_t other = 0; other < num_reqs; ++other) {
      const Request claim = (*this)[other];
      const bool overlaps = claim.start < request.start && claim.stop > request.stop;
      if (overlaps && claim.start < claim.stop) blame(claim.slot);
    }
  }

  // Engines put one-token decodes first and a long prefill last, so this usually saves the search.
  PRELAYER_INLINE int32_t guess(int32_t token) const { return token < num_reqs ? token : num_reqs - 1; }

  // The request that owns `token`, given a likely b and its request. It is empty if the token is padding or its offsets
  // are bad.
  PRELAYER_INLINE Request owner(int32_t token, int32_t b, Request request) const {
    if (!request.covers(token)) {
      const Indices starts = query_start_loc;
      b = last_at_most(num_reqs, token, [starts](int32_t i) { return starts[i]; });
      request = (*this)[b];
    }
    return request.covers(token) && offsets_fit(b, request) ? request : Request{};
  }

  // The index of `token` within its request, whose slot is valid; -1 if the engine's count is bad.
  PRELAYER_INLINE int64_t index_of(const Request& request, int32_t token) const {
    const int64_t count = num_computed_tokens[per_token ? token : request.slot];
    if (count < 0 || count > kMaxIndex) return -1;
    return per_token ? count : count + (token - request.start);
  }
};

}  // namespace prelayer
