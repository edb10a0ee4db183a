// The matrix product, by OpenBLAS. It is loaded on first use, as that takes longer than all of
// softlane's start, and a program without matrix products need not have it.

#include <atomic>
#include <cstdlib>
#include <string>
#include <thread>

#include "arrays/problems.h"
#include "core/message.h"
#include "core/os.h"
#include "softlane/config.h"

namespace softlane::arrays::on_cpu {
namespace {

template <class T>
using Gemm = void (*)(int order, int transpose_a, int transpose_b, int m, int n, int k, T alpha,
                      const T* a, int pitch_a, const T* b, int pitch_b, T beta, T* c, int pitch_c);

struct Blas {
  Gemm<float> sgemm;
  Gemm<double> dgemm;
  void (*set_threads)(int count);
};

std::string& blas_path() {
  static std::string path = os::library_file("openblas", 0);
  return path;
}

std::atomic<int> running_products = 0;

/// At exit OpenBLAS stops its threads, and may hang if a daemon thread is still multiplying.
void wait_for_products_at_exit() {
  std::atexit([] {
    while (running_products > 0) std::this_thread::yield();
  });
  os::at_fork(nullptr, nullptr, [] { running_products = 0; });
}

Blas load_blas() {
  void* const library = os::load_library(blas_path());
  if (library != nullptr) wait_for_products_at_exit();
  const auto find = [&](const std::string& name) {
    // The build on the Python index has a prefix on every name.
    void* found = library != nullptr ? os::find_symbol(library, "scipy_" + name) : nullptr;
    if (library != nullptr && found == nullptr) found = os::find_symbol(library, name);
    if (found != nullptr) return found;
    core::fail<Error>("matmul", "OpenBLAS could not be loaded (", os::library_error(),
                      "); install libopenblas0, or for Python scipy-openblas32");
  };
  return {reinterpret_cast<Gemm<float>>(find("cblas_sgemm")),
          reinterpret_cast<Gemm<double>>(find("cblas_dgemm")),
          reinterpret_cast<void (*)(int)>(find("openblas_set_num_threads"))};
}

template <class T>
void multiply(Gemm<T> gemm, const ProductProblem& p) {
  constexpr int kRowMajor = 101;
  const auto mode = [](const Factor& factor) { return factor.is_transposed ? 112 : 111; };
  for (std::int64_t i = 0; i < p.batch; ++i) {
    gemm(kRowMajor, mode(p.a), mode(p.b), p.m, p.n, p.k, 1,
         static_cast<const T*>(p.a.data) + i * p.a.batch_stride, static_cast<int>(p.a.pitch),
         static_cast<const T*>(p.b.data) + i * p.b.batch_stride, static_cast<int>(p.b.pitch), 0,
         static_cast<T*>(p.output) + i * p.m * p.n, p.n);
  }
}

}  // namespace

void set_blas_path(const char* path) { blas_path() = path; }

void run(const ProductProblem& problem) {
  static const Blas blas = load_blas();
  // OpenBLAS's threads are not OpenMP's, and both kinds spin for a while after their work. They
  // get in each other's way unless the product is long.
  constexpr double kThreadedFrom = 4e6;
  static std::atomic<int> threads = 0;
  const int wanted =
      1.0 * problem.m * problem.n * problem.k < kThreadedFrom ? 1 : get_num_threads();
  ++running_products;
  if (threads.exchange(wanted) != wanted) blas.set_threads(wanted);
  problem.dtype == DType::kFloat64 ? multiply(blas.dgemm, problem) : multiply(blas.sgemm, problem);
  --running_products;
}

}  // namespace softlane::arrays::on_cpu
