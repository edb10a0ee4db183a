#include "cuda/cublas.h"

#include <climits>
#include <map>
#include <mutex>

#include "core/message.h"
#include "cuda/devices.h"

namespace softlane::cuda::cublas {
namespace {

void check_status(int status) {
  if (status == kAllocationFailed) core::fail<MemoryError>("matmul", "cuBLAS ran out of memory");
  if (status != 0) core::fail<DeviceError>("matmul", "cuBLAS failed with status ", status);
}

int as_int(std::int64_t size) {
  if (size > INT_MAX) {
    core::fail<ValueError>("matmul", "a size or a stride is ", size, ", but cuBLAS takes up to ",
                           INT_MAX);
  }
  return static_cast<int>(size);
}

}  // namespace

void multiply(const Product& product, Stream stream) {
  static const auto create = reinterpret_cast<Create>(find("cublasCreate_v2"));
  static const auto set_stream = reinterpret_cast<SetStream>(find("cublasSetStream_v2"));
  static const auto gemm = reinterpret_cast<Gemm>(find("cublasGemmStridedBatchedEx"));
  const bool is_double = product.dtype == DType::kFloat64;
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  const auto number = [&](bool is_one) {
    const int i = is_one ? 1 : 0;
    return is_double ? static_cast<const void*>(kDoubles + i) : kFloats + i;
  };
  const int type = kTypes.at(static_cast<std::size_t>(product.dtype));

  // Each device has one handle, whose stream must not change before the product is queued.
  static std::mutex mutex;
  static std::map<int, void*> handles;
  const DeviceScope scope(stream.device);
  const std::lock_guard lock(mutex);
  void*& handle = handles[stream.device];
  if (handle == nullptr) {
    void* created = nullptr;
    check_status(create(&created));
    handle = created;
  }
  check_status(set_stream(handle, stream.handle));
  // cuBLAS is column-major, so it is asked for the transpose: b^T a^T.
  const Factor& a = product.a;
  const Factor& b = product.b;
  check_status(gemm(handle, b.is_transposed, a.is_transposed, as_int(product.n), as_int(product.m),
                    as_int(product.k), number(true), b.data, type, as_int(b.pitch), b.batch_stride,
                    a.data, type, as_int(a.pitch), a.batch_stride, number(product.adds),
                    product.out, kTypes.at(static_cast<std::size_t>(product.out_dtype)),
                    as_int(product.out_pitch), product.m * product.out_pitch, as_int(product.batch),
                    is_double ? kComputeDouble : kComputeFloat, kAnyAlgorithm));
}

}  // namespace softlane::cuda::cublas
