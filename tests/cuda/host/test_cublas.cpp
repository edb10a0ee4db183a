// The functions of cuBLAS that softlane calls, under the declarations of its own header.
#include <cublas_v2.h>

#include <string_view>

#include "arrays/cuda/arguments.h"
#include "cuda/cublas.h"
#include "global_memory.h"
#include "test_runtime.h"

namespace softlane::cuda {
namespace {

using arrays::cast;

static_assert(cublas::kTypes ==
              std::array<int, 4>{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F});
static_assert(cublas::kComputeFloat == CUBLAS_COMPUTE_32F &&
              cublas::kComputeDouble == CUBLAS_COMPUTE_64F);
static_assert(cublas::kAnyAlgorithm == CUBLAS_GEMM_DEFAULT &&
              cublas::kAllocationFailed == CUBLAS_STATUS_ALLOC_FAILED);
static_assert(CUBLAS_OP_N == 0 && CUBLAS_OP_T == 1);

struct Handle {
  int device;
  cudaStream_t stream;
};

cublasStatus_t create(cublasHandle_t* handle) {
  int device = 0;
  cudaGetDevice(&device);
  static std::array<Handle, 2> handles = {{{0, nullptr}, {1, nullptr}}};
  *handle = reinterpret_cast<cublasHandle_t>(&handles.at(device));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_stream(cublasHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<Handle*>(handle)->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

/// An element in a device's memory.
template <class T>
T& at(const void* data, std::int64_t index, int device) {
  T* const element = static_cast<T*>(const_cast<void*>(data)) + index;
  const cuda::host::Allocation* const memory = cuda::host::find_allocation(element);
  if (memory == nullptr || !memory->is_live || memory->device != device) {
    throw cuda::host::Fault("an access out of bounds by cuBLAS");
  }
  return *element;
}

cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t transpose_a,
                    cublasOperation_t transpose_b, int m, int n, int k, const void* alpha,
                    const void* a, cudaDataType type, int pitch_a, long long stride_a,
                    const void* b, cudaDataType type_b, int pitch_b, long long stride_b,
                    const void* beta, void* c, cudaDataType type_c, int pitch_c, long long stride_c,
                    int batch, cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  const bool is_double = compute == CUBLAS_COMPUTE_64F;
  if (pitch_a < (transpose_a == CUBLAS_OP_N ? m : k) ||
      pitch_b < (transpose_b == CUBLAS_OP_N ? k : n) || pitch_c < m || type != type_b ||
      (type != type_c && (is_double || type_c != CUDA_R_32F)) ||
      is_double != (type == CUDA_R_64F)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const auto number = [&](const void* from) {
    return is_double ? *static_cast<const double*>(from) : *static_cast<const float*>(from);
  };
  const double factor = number(alpha);
  const double kept = number(beta);
  const Handle own = *reinterpret_cast<Handle*>(handle);
  const auto dtype = static_cast<DType>(
      std::find(cublas::kTypes.begin(), cublas::kTypes.end(), type) - cublas::kTypes.begin());
  cuda::host::enqueue(own.stream, [=](int device) {
    if (device != own.device) throw cuda::host::Fault("a cuBLAS handle of another device");
    core::with_floating(dtype, [&]<class T>(std::type_identity<T>) {
      for (std::int64_t flat = 0; flat < std::int64_t{batch} * n * m; ++flat) {
        const std::int64_t row = flat % m;
        const std::int64_t column = flat / m % n;
        const std::int64_t item = flat / m / n;
        double sum = 0;
        for (std::int64_t i = 0; i < k; ++i) {
          const std::int64_t in_a =
              transpose_a == CUBLAS_OP_N ? row + i * pitch_a : i + row * pitch_a;
          const std::int64_t in_b =
              transpose_b == CUBLAS_OP_N ? i + column * pitch_b : column + i * pitch_b;
          sum += cast<double>(at<T>(a, item * stride_a + in_a, device)) *
                 cast<double>(at<T>(b, item * stride_b + in_b, device));
        }
        const auto put = [&]<class Out>(Out& out) {
          out = cast<Out>(factor * sum + (kept == 0 ? 0 : kept * cast<double>(out)));
        };
        const std::int64_t in_c = item * stride_c + row + column * pitch_c;
        type_c == type ? put(at<T>(c, in_c, device)) : put(at<float>(c, in_c, device));
      }
    });
  });
  return CUBLAS_STATUS_SUCCESS;
}

/// Compiles only if the header has a function of the first one's type.
template <class F>
constexpr bool is_declared(F* /*own*/, std::type_identity_t<F*> /*declared*/) {
  return true;
}

static_assert(sizeof(is_declared(create, cublasCreate_v2)) +
                  sizeof(is_declared(set_stream, cublasSetStream_v2)) +
                  sizeof(is_declared(gemm, cublasGemmStridedBatchedEx)) ==
              3);

}  // namespace

void* cublas::find(const char* name) {
  if (name == std::string_view("cublasSetStream_v2")) return reinterpret_cast<void*>(set_stream);
  if (name == std::string_view("cublasCreate_v2")) return reinterpret_cast<void*>(create);
  return name == std::string_view("cublasGemmStridedBatchedEx") ? reinterpret_cast<void*>(gemm)
                                                                : nullptr;
}

}  // namespace softlane::cuda
