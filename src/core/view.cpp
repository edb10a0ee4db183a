#include "softlane/view.h"

#include <cstdlib>
#include <limits>

#include "core/message.h"

namespace softlane {

using core::fail;

void Dims::throw_full() {
  fail<ValueError>("Dims", "the rank is above ", kMaxRank, ", the most that softlane accepts");
}

View::View(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device)
    : data_(data),
      dtype_(dtype),
      device_(device),
      shape_(shape),
      strides_(strides.empty() ? shape : strides) {
  if (strides_.size() != shape.size()) {
    fail<ValueError>("View", "strides is ", strides, ", but shape ", shape, " needs ", shape.size(),
                     " strides, or none for row-major order");
  }
  if (dtype > DType::kBool) {
    fail<TypeError>("View", "dtype is ", static_cast<int>(dtype), ", which is not a DType");
  }

  // Checked here once, so that no count or byte offset computed later can overflow.
  constexpr std::int64_t kLimit = std::numeric_limits<std::int64_t>::max() / 16;
  std::int64_t count = 1;
  std::int64_t reach = 0;
  for (std::size_t d = shape.size(); d-- > 0;) {
    if (shape[d] < 0) fail<ValueError>("View", "shape is ", shape, ", but sizes must be 0 or more");
    if (strides.empty()) strides_[d] = count;
    if (shape[d] == 0) numel_ = 0;
    if (shape[d] <= 1) continue;
    std::int64_t span = 0;
    if (__builtin_mul_overflow(count, shape[d], &count) || count > kLimit ||
        __builtin_mul_overflow(shape[d] - 1, strides_[d], &span) || span < -kLimit ||
        span > kLimit || reach + std::abs(span) > kLimit) {
      fail<ValueError>("View", "shape ", shape, " reaches more than ", kLimit,
                       " elements, the most that softlane can address");
    }
    reach += std::abs(span);
  }
  numel_ *= count;
  if (data == nullptr && numel_ > 0) {
    fail<ValueError>("View", "data is null, but shape ", shape, " has elements");
  }
}

}  // namespace softlane
