// The two pointer tables. Each is an int32 tensor whose row 0 is a Header and whose row 1 + slot is that
// slot's entry. A row of zeros is a plain text request. python/prelayer/ops/tables.py has the same layouts.
#pragma once

#include "span.h"

namespace prelayer {

// Bits of the word that opens every table row. python/prelayer/ops/faults.py puts them into words.
enum Fault : int32_t {
  kNoFault = 0,
  kBadTable = 1,
  kBadOffsets = 2,
  kBadSlot = 4,
  kBadIndex = 8,
  kBadId = 16,
  kBadPrefillLen = 32,
  kPositionOverflow = 64,
  kMissingRow = 128,
};

struct alignas(16) Header {
  int32_t faults;  // of every slot, and those that belong to none
  int32_t width;   // hidden size, or number of position axes
  DType dtype;     // of the rows; for positions, kFloat32 if they may be fractional, else kInt64
  int32_t max_model_len;
  int64_t stamp;     // of the process whose addresses the entries hold
  int64_t bad_slot;  // a slot number that raised kBadSlot
};

// Follows the name of a table that has another stamp.
constexpr char kForeignTable[] =
    " was not made by a state object of this process. A table holds addresses, so it cannot be saved: pass a live "
    "table to a saved program as an input";

struct RowSpan {
  int32_t start;
  int32_t stop;
  const char* data;  // null, with a stride of 0, over media tokens whose features are not set
  int64_t row_stride;

  PRELAYER_INLINE bool covers(int64_t index) const { return index >= start && index < stop; }
  PRELAYER_INLINE const char* row(int64_t index) const { return data + (index - start) * row_stride; }
};

struct alignas(16) RowEntry {
  int32_t faults;
  int32_t lacks_rows;  // whether any span has no data, which spares a CPU the search for one
  int32_t num_later;
  int32_t end;           // stop of the last span
  const RowSpan* later;  // the spans after the first, ascending
  RowSpan first;         // held here, because most requests have no other

  // The only span that can cover the token at `index`.
  PRELAYER_INLINE RowSpan nearest(int64_t index) const {
    if (index < first.stop || index >= end) return first;
    const RowSpan* spans = later;
    return spans[last_at_most(num_later, index, [spans](int32_t i) { return spans[i].start; })];
  }
};

struct alignas(16) PositionEntry {
  int32_t faults;
  int32_t num_tokens;
  SpanList spans;
};

static_assert(sizeof(Header) == 32 && sizeof(RowEntry) == 48 && sizeof(PositionEntry) == 32);

// Reads a header or an entry whole, so that a GPU waits for memory once.
template <typename Record>
PRELAYER_INLINE Record read_record(const Record* address) {
#ifdef __CUDA_ARCH__
  struct Vectors {
    uint4 at[sizeof(Record) / 16];
  } vectors;
#pragma unroll
  for (int i = 0; i < sizeof(Record) / 16; ++i) vectors.at[i] = reinterpret_cast<const uint4*>(address)[i];
  return bit_cast<Record>(vectors);
#else
  return *address;
#endif
}

template <typename Entry>
struct Table {
  Entry* rows = nullptr;
  // What the header must say before any address is followed.
  int64_t stamp = 0;
  int32_t width = 0;
  DType dtype = DType::kOther;

  PRELAYER_INLINE Header header() const { return read_record(reinterpret_cast<const Header*>(rows)); }
  PRELAYER_INLINE const Entry& entry(int64_t slot) const { return rows[1 + slot]; }
  PRELAYER_INLINE Entry operator[](int64_t slot) const { return read_record(&entry(slot)); }
  PRELAYER_INLINE bool usable() const {
    const Header found = header();
    return (found.stamp == stamp) & (found.width == width) & (found.dtype == dtype);
  }
};

}  // namespace prelayer
