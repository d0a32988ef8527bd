#include "scan.h"

#include <algorithm>

#include "../message.h"

namespace prelayer::host {
namespace {

// The first index from `start` on, `stop` at most, that holds another value than `start` does.
int64_t run_end(const int64_t* values, int64_t start, int64_t stop) {
  const int64_t value = values[start];
  return std::find_if(values + start + 1, values + stop, [value](int64_t other) { return other != value; }) - values;
}

}  // namespace

std::vector<Sequence> find_sequences(const int64_t* mask, int64_t rows, int64_t length,
                                     const std::vector<int64_t>& boundaries) {
  std::vector<Sequence> sequences;
  auto boundary = boundaries.begin();
  int64_t seen = 0;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t open = 0;  // the mask's number for the prompt that can still grow
    for (int64_t start = row * length, stop; start < (row + 1) * length; start = stop) {
      const int64_t number = mask ? mask[start] : 1;
      PRELAYER_REQUIRE(number >= 0, "attention_mask[", row, ", ", start - row * length, "] is ", number,
                       ", but must be 0 for padding or a positive number");
      stop = (row + 1) * length;
      if (number > 0) {
        for (; boundary != boundaries.end() && *boundary <= seen; ++boundary) open = 0;
        if (boundary != boundaries.end()) stop = start + std::min(stop - start, *boundary - seen);
      }
      if (mask) stop = run_end(mask, start, stop);
      if (number == 0) continue;
      if (number != open) sequences.emplace_back(row, 0, Pieces{});
      open = number;
      std::get<1>(sequences.back()) += stop - start;
      std::get<2>(sequences.back()).emplace_back(start, stop);
      seen += stop - start;
    }
  }
  return sequences;
}

std::vector<Run> find_runs(const int64_t* values, const Pieces& pieces, const std::vector<int64_t>* wanted) {
  const auto is_wanted = [wanted](int64_t value) {
    return wanted ? std::find(wanted->begin(), wanted->end(), value) != wanted->end() : value != 0;
  };
  std::vector<Run> runs;
  int64_t before = 0;
  for (const auto& [first, last] : pieces) {
    for (int64_t start = first, stop; start < last; start = stop) {
      stop = run_end(values, start, last);
      if (!is_wanted(values[start])) continue;
      const int64_t offset = before + start - first;
      if (!runs.empty()) {
        auto& [value, previous, length] = runs.back();
        if (value == values[start] && previous + length == offset) {
          length += stop - start;
          continue;
        }
      }
      runs.emplace_back(values[start], offset, stop - start);
    }
    before += last - first;
  }
  return runs;
}

std::vector<RowSpan> unmasked_spans(const uint8_t* mask, int32_t count, uintptr_t rows, int64_t row_stride) {
  std::vector<RowSpan> spans;
  for (int32_t i = 0; i < count; ++i) {
    if (mask[i] != 0) continue;
    if (spans.empty() || spans.back().stop != i) {
      spans.push_back({i, i, reinterpret_cast<const char*>(rows + i * row_stride), row_stride});
    }
    ++spans.back().stop;
  }
  return spans;
}

}  // namespace prelayer::host
