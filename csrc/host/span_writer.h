// Encodes position spans, in token order, as span.h lays them out.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "../span.h"

namespace prelayer::host {

using Axes = std::array<int32_t, kMaxDims>;

struct Shape {
  int32_t width = kOneRow;
  Axes column_step{};
  Axes row_step{};
};

inline Shape text_shape() {
  Shape shape;
  shape.column_step.fill(1);
  return shape;
}

class SpanWriter {
 public:
  explicit SpanWriter(int num_dims) : num_dims_(num_dims) {}

  int32_t num_spans() const { return static_cast<int32_t>(starts_.size()); }
  int32_t num_tokens() const { return num_tokens_; }

  void add_grid(int32_t length, const Axes& base, Shape shape) {
    for (int axis = num_dims_; axis < kMaxDims; ++axis) shape.column_step[axis] = shape.row_step[axis] = 0;
    const auto key = std::make_tuple(shape.width, shape.column_step, shape.row_step);
    const auto [known, is_new] = shapes_.try_emplace(key, static_cast<int32_t>(pool_.size()));
    if (is_new) {
      pool_.push_back(shape.width);
      append(pool_, shape.column_step);
      append(pool_, shape.row_step);
    }
    last_shape_ = known->second;
    repeat_grid(length, base);
  }

  // Another span of the shape that add_grid was last given.
  void repeat_grid(int32_t length, const Axes& base) {
    open_span(last_shape_, base);
    num_tokens_ += length;
    in_raw_span_ = false;
  }

  // Consecutive raw tokens share one span.
  void add_raw_token(const Axes& values) {
    if (!in_raw_span_) {
      open_span(static_cast<int32_t>(pool_.size()), Axes{});
      pool_.push_back(0);
    }
    append(pool_, values);
    ++num_tokens_;
    in_raw_span_ = true;
  }

  std::vector<int32_t> words() const {
    std::vector<int32_t> all;
    all.reserve(starts_.size() + spans_.size() + pool_.size());
    for (const auto* part : {&starts_, &spans_, &pool_}) all.insert(all.end(), part->begin(), part->end());
    return all;
  }

 private:
  void append(std::vector<int32_t>& to, const Axes& axes) const {
    for (int axis = 0; axis < num_dims_; ++axis) to.push_back(axes[axis]);
  }

  void open_span(int32_t shape_offset, const Axes& base) {
    starts_.push_back(num_tokens_);
    spans_.push_back(shape_offset);
    append(spans_, base);
  }

  int num_dims_;
  int32_t num_tokens_ = 0;
  int32_t last_shape_ = 0;
  bool in_raw_span_ = false;
  std::vector<int32_t> starts_, spans_, pool_;
  std::map<std::tuple<int32_t, Axes, Axes>, int32_t> shapes_;
};

}  // namespace prelayer::host
