#include "builder.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "../message.h"

namespace prelayer::host {
namespace {

// Past this, float32 gives neighbouring tokens the same position.
constexpr double kMaxFractional = 1 << 24;

Point on_all_axes(double value) {
  Point point;
  point.fill(value);
  return point;
}

}  // namespace

Builder::Builder(int num_dims, bool fractional) : num_dims_(num_dims), fractional_(fractional), writer_(num_dims) {
  PRELAYER_REQUIRE(num_dims >= 1 && num_dims <= kMaxDims, "num_dims must be from 1 to ", kMaxDims, ", got ", num_dims);
}

int32_t Builder::word(double value) const {
  return fractional_ ? bit_cast<int32_t>(static_cast<float>(value)) : static_cast<int32_t>(value);
}

void Builder::require_room(int64_t length) const {
  PRELAYER_REQUIRE(length > 0 && length <= INT32_MAX - writer_.num_tokens(), "a layout of ", writer_.num_tokens(),
                   " tokens cannot take ", length, " more");
}

double Builder::reach(double position) {
  const double limit = fractional_ ? kMaxFractional - 1 : INT32_MAX;
  if (!(position >= 0 && position <= limit)) {
    throw std::overflow_error(message(std::setprecision(12), "position ", position, " would overflow ",
                                      fractional_ ? "the whole numbers of float32" : "int32", " (0 to ", limit, ")"));
  }
  largest_ = std::max(largest_, position);
  return position;
}

double Builder::time_of(const Clock& clock, int64_t frame) const {
  return sum(cursor, fractional_ ? clock.at(frame) : std::trunc(clock.at(frame)));
}

void Builder::add_text_until(int64_t stop) {
  const int64_t count = stop - writer_.num_tokens();
  if (count == 0) return;
  add_grid(count, on_all_axes(cursor), text_shape());
  cursor = sum(cursor, count);
}

void Builder::add_frames(int64_t frames, int32_t height, int32_t width, const Clock& clock, bool diagonal) {
  PRELAYER_REQUIRE(num_dims_ >= 2 && frames > 0 && frames <= INT32_MAX && height > 0 && width > 0, "a grid of ", frames,
                   " x ", height, " x ", width, " does not fit on ", num_dims_, " axes");
  const int64_t area = int64_t{height} * width;
  require_room(area);
  require_room(area * frames);
  const int64_t side = std::max(height, width);
  const auto corner = [&](int64_t frame) {
    Point point = on_all_axes(diagonal ? cursor + frame * side : cursor);
    if (!diagonal && num_dims_ > 2) point[0] = time_of(clock, frame);
    return point;
  };
  // No frame starts before the one ahead of it, so the last reaches furthest.
  const Point last = corner(frames - 1);
  const double time = reach(last[0]);
  const double largest = std::max(time, reach(sum(last[num_dims_ - 1], side - 1)));

  Shape shape{width, {}, {}};
  shape.row_step[num_dims_ - 2] = shape.column_step[num_dims_ - 1] = 1;
  for (int64_t frame = 0; frame < frames; ++frame) {
    const Point point = corner(frame);
    Axes base{};
    for (int axis = 0; axis < num_dims_; ++axis) base[axis] = word(point[axis]);
    if (frame == 0) {
      writer_.add_grid(static_cast<int32_t>(area), base, shape);
    } else {
      writer_.repeat_grid(static_cast<int32_t>(area), base);
    }
  }
  cursor = sum(largest, 1);
}

double Builder::add_grid(int64_t length, const Point& base, const Shape& shape) {
  require_room(length);
  PRELAYER_REQUIRE(shape.width > 0, "a grid must be at least 1 wide, got ", shape.width);
  const int64_t row = (length - 1) / shape.width, column = (length - 1) % shape.width;
  double largest = 0;
  Axes words{};
  for (int axis = 0; axis < num_dims_; ++axis) {
    const int64_t across = shape.column_step[axis], down = shape.row_step[axis];
    int64_t offset = row * down + column * across;
    if (row > 0) offset = std::max(offset, (row - 1) * down + (shape.width - 1) * across);
    words[axis] = word(reach(base[axis]));
    largest = std::max(largest, reach(sum(base[axis], offset)));
  }
  writer_.add_grid(static_cast<int32_t>(length), words, shape);
  return largest;
}

double Builder::add_text_part(int64_t first, int64_t stop) {
  require_room(stop - first);
  double largest = 0;
  while (first < stop) {
    // A rounded base drifts from the cursor's own sums once those pass a power of two: start a new span there.
    const double base = sum(cursor, first);
    int64_t next = fractional_ ? first + 1 : stop;
    while (next < stop && sum(base, next - first) == sum(cursor, next)) ++next;
    largest = add_grid(next - first, on_all_axes(base), text_shape());
    first = next;
  }
  return largest;
}

void Builder::add_token(const Point& point) {
  require_room(1);
  Axes words{};
  for (int axis = 0; axis < num_dims_; ++axis) words[axis] = word(reach(point[axis]));
  writer_.add_raw_token(words);
}

double Builder::finish(int64_t num_tokens, std::optional<double> delta) {
  const int64_t written = writer_.num_tokens(), rest = num_tokens - written;
  if (rest > 0) reach(sum(cursor, rest - 1));
  const double result = delta ? *delta : sum(sum(largest_, 1), -num_tokens);
  const bool implied = cursor == std::floor(cursor) && cursor - written == result;
  if (rest > 0 && !implied) add_text_until(num_tokens);
  return result;
}

}  // namespace prelayer::host
