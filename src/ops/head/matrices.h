// Scratch memory, copies and products for one call of a head, on its device.
#pragma once

#include <vector>

#include "core/product.h"
#include "cpu/block_cache.h"
#include "cuda/memory.h"
#include "ops/dispatch.h"
#include "softlane/head.h"

namespace softlane::ops::head {

using core::StridedMatrix;

inline DType sum_dtype(DType operands) {
  return operands == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

/// The bytes from one row of scratch to the next. An odd multiple of 128 suits cuBLAS's fastest
/// kernels, and spreads a column over all sets of a CPU's caches.
std::int64_t pitch_for(std::int64_t columns, DType dtype);

/// For a view of one or two dims. One dim makes a row.
StridedMatrix matrix_of(const View& view);

/// An array of any batch shape and a last dim, with its rows in row-major order.
struct TokenRows {
  explicit TokenRows(const View& view);

  /// Its row stride holds only if the axis is uniform.
  StridedMatrix matrix;
  core::Axis axis;
};

/// Whether the products are a library's, which takes only plain matrices of one dtype.
inline bool has_library_products(Device device, const HeadOptions& options) {
  return options.products != nullptr || device.type == DeviceType::kCuda;
}

class Matrices {
 public:
  Matrices(std::string_view op, Device device, const HeadOptions& options, const Context& context);
  Matrices(const Matrices&) = delete;
  Matrices& operator=(const Matrices&) = delete;
  ~Matrices();

  Device device() const { return device_; }
  const Context& context() const { return context_; }
  bool has_library() const { return has_library_products(device_, options_); }

  /// Memory that lasts for the call. Ask for all of it before any result is written.
  template <class T = std::byte>
  T* allocate(std::int64_t count) {
    return reinterpret_cast<T*>(allocate_bytes(count, sizeof(T)));
  }
  StridedMatrix allocate(DType dtype, std::int64_t rows, std::int64_t columns);

  MutableView view_of(const StridedMatrix& matrix) const;

  template <class Problem>
  void run(const Problem& problem) const {
    dispatch(problem, device_, context_);
  }
  void copy(const core::CopyProblem& problem) const { run(problem); }
  void clear(const StridedMatrix& matrix) const { copy({{}, matrix}); }

  /// Whether a product can use the matrix where it lies, if it is to have `dtype`.
  bool can_multiply(const StridedMatrix& matrix, DType dtype) const;

  /// Each of its matrices has passed can_multiply(). For a library, `out` is rounded twice if it
  /// has half precision and an addend.
  void multiply(const core::ProductProblem& problem) const;

  /// Both wait for a GPU.
  void to_host(void* to, const void* from, std::size_t bytes) const;
  void to_device(void* to, const void* from, std::size_t bytes) const;

 private:
  std::byte* allocate_bytes(std::int64_t count, std::int64_t size);
  cuda::Stream stream() const { return gpu_stream(device_, context_, Family::kNone); }

  std::string_view op_;
  Device device_;
  const HeadOptions& options_;
  const Context& context_;
  std::vector<cpu::MemoryBlock> blocks_;
  std::vector<cuda::Buffer> buffers_;
};

}  // namespace softlane::ops::head
