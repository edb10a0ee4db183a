// The matrix product, by cuBLAS.
#include "arrays/cuda/cublas.h"

#include <map>
#include <mutex>

#include "arrays/cuda/arguments.h"
#include "arrays/problems.h"
#include "core/message.h"
#include "cuda/devices.h"

namespace softlane::arrays::on_gpu {
namespace {

void check_cublas(int status) {
  if (status == cublas::kAllocationFailed)
    core::fail<MemoryError>("matmul", "cuBLAS ran out of memory");
  if (status != 0) core::fail<DeviceError>("matmul", "cuBLAS failed with status ", status);
}

/// One for each device, which works on its default stream.
void* handle_for(int device) {
  static std::mutex mutex;
  static std::map<int, void*> handles;
  const std::lock_guard lock(mutex);
  void*& handle = handles[device];
  if (handle != nullptr) return handle;
  void* created = nullptr;
  check_cublas(reinterpret_cast<cublas::Create>(find_in_cublas("cublasCreate_v2"))(&created));
  return handle = created;
}

}  // namespace

void run(const ProductProblem& problem, int device) {
  static const auto gemm =
      reinterpret_cast<cublas::Gemm>(find_in_cublas("cublasGemmStridedBatchedEx"));
  const cuda::DeviceScope scope(device);
  const bool is_double = problem.dtype == DType::kFloat64;
  static constexpr float kFloats[] = {1, 0};
  static constexpr double kDoubles[] = {1, 0};
  const auto factor = [&](int i) {
    return is_double ? static_cast<const void*>(kDoubles + i) : kFloats + i;
  };
  const int type = cublas::kTypes.at(static_cast<std::size_t>(problem.dtype));
  // cuBLAS is column-major, so it is asked for the transpose: b^T a^T.
  const Factor& a = problem.a;
  const Factor& b = problem.b;
  check_cublas(
      gemm(handle_for(device), b.is_transposed, a.is_transposed, problem.n, problem.m, problem.k,
           factor(0), b.data, type, static_cast<int>(b.pitch), b.batch_stride, a.data, type,
           static_cast<int>(a.pitch), a.batch_stride, factor(1), problem.output, type, problem.n,
           std::int64_t{problem.m} * problem.n, static_cast<int>(problem.batch),
           is_double ? cublas::kComputeDouble : cublas::kComputeFloat, cublas::kAnyAlgorithm));
}

}  // namespace softlane::arrays::on_gpu
