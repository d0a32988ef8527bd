// Lays a prompt out piece by piece, straight into spans. python/prelayer/positions/rules.py drives it.
#pragma once

#include <optional>

#include "span_writer.h"

namespace prelayer::host {

// A position on each axis. A double holds every int32 and every float32.
using Point = std::array<double, kMaxDims>;

// The time of a video's frames, in float32 as the models compute it: the order of the products matters.
struct Clock {
  float seconds;
  float rate;
  bool rate_first;

  float at(int64_t frame) const {
    const auto i = static_cast<float>(frame);
    return rate_first ? i * (rate * seconds) : (i * seconds) * rate;
  }
};

// Throws std::overflow_error for a position past int32 or, if fractional, past the whole numbers of float32.
// Each add_ that returns a number returns the largest position that it wrote.
class Builder {
 public:
  Builder(int num_dims, bool fractional);

  double cursor = 0;  // where the next text token goes

  int num_dims() const { return num_dims_; }
  bool fractional() const { return fractional_; }
  const SpanWriter& writer() const { return writer_; }

  // a + b as this layout's dtype would hold it.
  double sum(double a, double b) const { return fractional_ ? static_cast<float>(a + b) : a + b; }
  // The time axis of a frame, for a video that starts at the cursor.
  double time_of(const Clock& clock, int64_t frame) const;

  // These two start at the cursor, and move it.
  void add_text_until(int64_t stop);
  // Rows and columns go on the last two axes. `diagonal` starts each frame past the one before, on all axes.
  void add_frames(int64_t frames, int32_t height, int32_t width, const Clock& clock, bool diagonal);

  // Steps must not be negative.
  double add_grid(int64_t length, const Point& base, const Shape& shape);
  // The tokens from `first` up to `stop` of text that starts at the cursor.
  double add_text_part(int64_t first, int64_t stop);
  void add_token(const Point& point);

  // Fills up to `num_tokens` with text. Returns `delta`, or else the largest position + 1 - num_tokens.
  double finish(int64_t num_tokens, std::optional<double> delta);

  int32_t word(double value) const;

 private:
  void require_room(int64_t length) const;
  double reach(double position);

  int num_dims_;
  bool fractional_;
  double largest_ = -1;
  SpanWriter writer_;
};

}  // namespace prelayer::host
