// A tensor argument with its name, so that every failed check can say which one and what it held.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>

#include "../csrc/message.h"
#include "direct.h"

namespace prelayer::ext {

using torch::stable::Tensor;

class Argument {
 public:
  Argument(const char* name, const Tensor& tensor) : name(name), tensor_(&tensor) {
    const AtenTensorHandle handle = tensor.get();
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(handle, &rank));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(handle, &sizes_));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(handle, &strides_));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(handle, &device_index));
    if (tensor.is_cpu()) device_index = -1;
    int32_t code;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(handle, &code));
    dtype = dtype_of(code);
    data_ = static_cast<char*>(tensor.data_ptr());
  }

  // A view never has DType::kOther.
  Argument(const char* name, const View& view)
      : name(name),
        rank(view.rank),
        dtype(view.dtype),
        device_index(view.device_index),
        data_(view.data),
        sizes_(view.sizes),
        strides_(view.strides) {}

  const char* name;
  int64_t rank;
  DType dtype;
  int32_t device_index;

  int64_t size(int64_t dim) const { return sizes_[dim]; }
  int64_t byte_stride(int64_t dim) const { return strides_[dim] * element_size(dtype); }
  // The stride of an axis of size 1 is arbitrary, and would only make the view look unaligned.
  int64_t step(int64_t dim) const { return size(dim) == 1 ? 0 : byte_stride(dim); }
  char* data() const { return data_; }
  bool empty() const { return std::find(sizes_, sizes_ + rank, 0) != sizes_ + rank; }
  bool is_float() const { return dtype <= DType::kBFloat16; }
  bool is_integer() const { return dtype == DType::kInt32 || dtype == DType::kInt64; }

  std::string shape() const { return list(sizes_); }
  std::string dtype_name() const {
    constexpr const char* kNames[] = {"float32", "float16",       "bfloat16",   "int32",
                                      "int64",   "float8_e4m3fn", "float8_e5m2"};
    if (dtype != DType::kOther) return kNames[static_cast<int>(dtype)];
    using torch::headeronly::ScalarType;
    const ScalarType type = tensor_->scalar_type();
    if (type == ScalarType::Double) return "float64";
    if (type == ScalarType::Short) return "int16";
    if (type == ScalarType::Char) return "int8";
    return type == ScalarType::Byte ? "uint8" : torch::headeronly::toString(type);
  }
  std::string device_name() const { return device_index >= 0 ? message("cuda:", device_index) : "cpu"; }

  void require_rank(int64_t expected, const char* axes) const {
    PRELAYER_REQUIRE(rank == expected, name, " must have shape ", axes, ", got ", shape());
  }

  void require_device_of(const Argument& other) const {
    PRELAYER_REQUIRE(device_index == other.device_index, name, " is on device ", device_name(), ", but ", other.name,
                     " is on ", other.device_name());
  }

  // An expanded tensor would have several results land on one element.
  void require_writable() const {
    bool expanded = false;
    for (int64_t dim = 0; dim < rank; ++dim) expanded |= sizes_[dim] > 1 && strides_[dim] == 0;
    PRELAYER_REQUIRE(!expanded || empty(), name, " is written to, so it cannot be an expanded view; got shape ",
                     shape(), " with strides ", list(strides_));
  }

  // Bumps the version counter, so that autograd notices if it saved the old values. The stable ABI has no
  // call for that, but an in-place transpose of an axis with itself does nothing else.
  void mark_written() const {
    if (tensor_ == nullptr) return;  // a direct call bumps it from Python
    using torch::stable::detail::from;
    StableIValue is_inference[] = {from(*tensor_)};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::is_inference", "", is_inference, TORCH_ABI_VERSION));
    if (torch::stable::detail::to<bool>(is_inference[0])) return;  // it has no counter, and autograd cannot save it
    StableIValue stack[] = {from(*tensor_), from(int64_t{0}), from(int64_t{0})};
    const bool bumped = torch_call_dispatcher("aten::transpose_", "", stack, TORCH_ABI_VERSION) == TORCH_SUCCESS;
    PRELAYER_REQUIRE(bumped, name, " cannot be written in place: it is a leaf that needs gradients, or a view of one");
    torch::stable::detail::to<Tensor>(stack[0]);  // releases the result
  }

  Indices indices(const Argument& anchor) const {
    require_rank(1, "[n]");
    return first_indices(anchor);
  }

  // Along the last axis.
  Indices first_indices(const Argument& anchor) const {
    require_device_of(anchor);
    PRELAYER_REQUIRE(is_integer(), name, " must have dtype int32 or int64, got ", dtype_name());
    const int64_t stride = size(rank - 1) > 1 ? byte_stride(rank - 1) : 0;
    PRELAYER_REQUIRE(stride <= UINT32_MAX, name, " has entries ", stride, " bytes apart, over the limit of 4 GiB");
    return {data(), static_cast<uint32_t>(stride), dtype == DType::kInt64};
  }

  Matrix matrix(const char* axes, const Argument& anchor) const {
    require_rank(2, axes);
    require_device_of(anchor);
    return {data(), byte_stride(0), size(1) == 1 ? element_size(dtype) : byte_stride(1), dtype};
  }

 private:
  static DType dtype_of(int32_t code) {
    static const int32_t codes[] = {aoti_torch_dtype_float32(),    aoti_torch_dtype_float16(),
                                    aoti_torch_dtype_bfloat16(),   aoti_torch_dtype_int32(),
                                    aoti_torch_dtype_int64(),      aoti_torch_dtype_float8_e4m3fn(),
                                    aoti_torch_dtype_float8_e5m2()};
    for (int i = 0; i < static_cast<int>(DType::kOther); ++i) {
      if (codes[i] == code) return static_cast<DType>(i);
    }
    return DType::kOther;
  }

  std::string list(const int64_t* values) const {
    std::string text = "[";
    for (int64_t dim = 0; dim < rank; ++dim) text += message(dim ? ", " : "", values[dim]);
    return text + "]";
  }

  const Tensor* tensor_ = nullptr;
  char* data_;
  int64_t* sizes_;
  int64_t* strides_;
};

}  // namespace prelayer::ext
