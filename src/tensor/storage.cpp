// The memory of tensors.
#include <cstdlib>

#include "core/layout.h"
#include "cuda/devices.h"
#include "tensor/release.h"
#include "tensor/state.h"

namespace softlane::detail {

Storage::Storage(std::size_t bytes, Device where) : data(small_), device(where), is_own_(true) {
  if (device.type == DeviceType::kCuda) {
    cuda::release_pending(device.index);
    on_gpu_ = cuda::Buffer(bytes, {device.index});
    data = on_gpu_.data();
  } else if (bytes > sizeof(small_)) {
    block_ = bytes >= cpu::kCachedFromBytes ? cpu::acquire_block(bytes)
                                            : cpu::MemoryBlock{std::malloc(bytes), 0};
    data = static_cast<std::byte*>(block_.data);
    if (data == nullptr)
      fail<MemoryError>("softlane", "could not allocate ", bytes, " bytes for a tensor");
  }
}

Storage::~Storage() {
  block_.bytes > 0 ? cpu::release_block(block_) : std::free(block_.data);
  if (!is_own_) release_without_recursion(std::move(owner_));
}

TensorState::~TensorState() {
  if (grad.defined()) release_without_recursion(std::make_shared<Tensor>(std::move(grad)));
}

std::int64_t count_of(const Dims& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

void check_creation(std::string_view op, const Dims& shape, DType dtype, Device device) {
  if (!is_floating(dtype) && dtype != DType::kInt64 && dtype != DType::kBool) {
    fail<DTypeError>(op, "dtype is ", dtype,
                     ", but must be float16, bfloat16, float32, float64, int64 or bool");
  }
  constexpr std::int64_t kMostElements = std::int64_t{1} << 58;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) fail<ShapeError>(op, "the shape is ", shape, ", but sizes must be 0 or more");
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count) ||
        count > kMostElements) {
      fail<ShapeError>(op, "the shape is ", shape, ", but may have at most ", kMostElements,
                       " elements");
    }
  }
  if (device.type == DeviceType::kCuda) cuda::check_device(op, "device is", device.index);
}

Tensor allocate(const Dims& shape, DType dtype, Device device, const Dims& strides) {
  if (device.type == DeviceType::kCpu) device.index = 0;
  return make_tensor(std::make_shared<Storage>(count_of(shape) * size_of(dtype), device), dtype,
                     {shape, strides.empty() ? row_major_strides(shape) : strides});
}

Tensor allocate_like(const Tensor& like, DType dtype) {
  if (like.is_contiguous()) return allocate(like.shape(), dtype, like.device());
  return allocate(like.shape(), dtype, like.device(), core::strides_like(like.data()));
}

}  // namespace softlane::detail
