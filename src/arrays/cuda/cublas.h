// What is used of cuBLAS's interface, so that a build needs no cuBLAS. A test holds it to the
// header.
#pragma once

#include <array>

namespace softlane::arrays::on_gpu::cublas {

using Create = int (*)(void** handle);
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

}  // namespace softlane::arrays::on_gpu::cublas
