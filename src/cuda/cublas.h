// Matrix products by cuBLAS. What is used of its interface is declared here, so that a build needs
// no cuBLAS. A test holds that to the header.
#pragma once

#include <array>

#include "cuda/runtime.h"

namespace softlane::cuda::cublas {

/// One of a batch of matrices. Its rows, or if it is transposed its columns, are `pitch` apart.
struct Factor {
  const void* data;
  bool is_transposed;
  std::int64_t pitch;
  std::int64_t batch_stride = 0;
};

/// out = a b, or out += a b, for a batch of m x k and k x n matrices. Strides count elements. The
/// sums are float32, or float64 for those operands.
struct Product {
  DType dtype;
  /// That of the operands, or float32.
  DType out_dtype;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  Factor a;
  Factor b;
  void* out;
  std::int64_t out_pitch;
  bool adds = false;
  std::int64_t batch = 1;
};

/// Throws ValueError for a size or a pitch beyond an int.
void multiply(const Product& product, Stream stream);

/// A function of cuBLAS, which is loaded on first use. Throws DeviceError.
void* find(const char* name);

using Create = int (*)(void** handle);
using SetStream = int (*)(void* handle, void* stream);
using Gemm = int (*)(void* handle, int transpose_a, int transpose_b, int m, int n, int k,
                     const void* alpha, const void* a, int type_a, int pitch_a, long long stride_a,
                     const void* b, int type_b, int pitch_b, long long stride_b, const void* beta,
                     void* c, int type_c, int pitch_c, long long stride_c, int batch, int compute,
                     int algorithm);

/// For each floating DType.
inline constexpr std::array<int, 4> kTypes = {2, 14, 0, 1};
inline constexpr int kComputeFloat = 68;
inline constexpr int kComputeDouble = 70;
inline constexpr int kAnyAlgorithm = -1;
inline constexpr int kAllocationFailed = 3;

}  // namespace softlane::cuda::cublas
