// Times the head's three products beside the CPU's peak, and the whole head beside its products.
// The arguments are the tokens, the features and the classes.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string>

#include "cpu/isa.h"
#include "cpu/kernels/product_formats.h"
#include "cpu/threads.h"
#include "ops/head/matrices.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

constexpr int kRounds = 5;
constexpr std::int64_t kPeakSteps = 1 << 24;
constexpr int kPeakSums = simd::kRegisters / 4 * 3;

/// Has every thread multiply and add in its registers. Returns the operations that they did.
template <class Format>
double run_at_peak(const float* numbers) {
  using V = Vec<float>;
  parallel_for(default_pool(), get_num_threads(), [numbers](int /*thread*/) {
    const V a = load<float, V>(numbers);
    V sums[kPeakSums];
    unrolled<kPeakSums>([&](int i)
                            SOFTLANE_INLINE_LAMBDA { sums[i] = load<float, V>(numbers + i); });
    for (std::int64_t step = 0; step < kPeakSteps; ++step) {
      const V b = repeated(numbers + step % 64);
      unrolled<kPeakSums>(
          [&](int i) SOFTLANE_INLINE_LAMBDA { sums[i] = Format::multiply_add(a, b, sums[i]); });
    }
    unrolled<kPeakSums>([&](int i) SOFTLANE_INLINE_LAMBDA {
      [[maybe_unused]] const volatile auto kept = sums[i].part[0];
    });
  });
  return 2.0 * get_num_threads() * kPeakSteps * kPeakSums * V::kSize * Format::kDepth;
}

double run_at_peak([[maybe_unused]] DType dtype, const float* numbers) {
#ifdef SOFTLANE_WITH_PAIRS
  if (dtype == DType::kBFloat16 && has_fast_pairs()) return run_at_peak<Pairs>(numbers);
#endif
  return run_at_peak<Widened<float>>(numbers);
}

/// The median seconds of each call, over rounds in which they take turns.
std::vector<double> median_seconds(const std::vector<std::function<void()>>& calls) {
  std::vector<std::vector<double>> times(calls.size());
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const auto start = std::chrono::steady_clock::now();
      calls[i]();
      times[i].push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::ranges::sort(own);
    medians.push_back(own[kRounds / 2]);
  }
  return medians;
}

void report(DType dtype, std::int64_t tokens, std::int64_t features, std::int64_t classes) {
  const ops::HeadOptions options;
  const Context context;
  ops::head::Matrices matrices("time_products", {}, options, context);
  std::vector<float> numbers(tokens + features + classes + 128);
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = std::sin(static_cast<float>(i * i % 10007)) / 4;
  const auto filled = [&](DType own, std::int64_t rows, std::int64_t columns) {
    const auto bytes = static_cast<std::ptrdiff_t>(size_of(own));
    const StridedMatrix x{
        matrices.allocate(rows * columns * bytes), own, rows, columns, columns * bytes, bytes};
    matrices.copy(
        {{{reinterpret_cast<std::byte*>(numbers.data()), DType::kFloat32, rows, columns, 4, 4}},
         x});
    return x;
  };
  const StridedMatrix input = filled(dtype, tokens, features);
  const StridedMatrix weight = filled(dtype, classes, features);
  const StridedMatrix of_input = filled(dtype, tokens, features);
  const StridedMatrix of_weight = filled(dtype, classes, features);
  const StridedMatrix logits = matrices.allocate(DType::kFloat32, tokens, classes);
  const ProductOperand gradient{logits, DType::kFloat32, true};

  const std::vector<std::int64_t> labels(tokens);
  const MutableView grad_input = matrices.view_of(of_input);
  const MutableView grad_weight = matrices.view_of(of_weight);
  float loss = 0;
  double peak_operations = 0;
  const std::vector<double> seconds = median_seconds({
      [&] { peak_operations = run_at_peak(dtype, numbers.data()); },
      [&] {
        matrices.multiply({{input}, {weight}, logits});
      },
      [&] {
        matrices.multiply({gradient, {weight.transposed()}, of_input});
      },
      [&] {
        matrices.multiply({gradient.transposed(), {input.transposed()}, of_weight});
      },
      [&] {
        ops::linear_cross_entropy({matrices.view_of(input), matrices.view_of(weight)},
                                  {labels.data(), tokens}, {&loss, {}}, {},
                                  {{&grad_input, &grad_weight}});
      },
  });
  const double peak = peak_operations / seconds[0];
  const double at_peak = 2 * static_cast<double>(tokens * features * classes) / peak;
  const double products = seconds[1] + seconds[2] + seconds[3];
  std::printf(
      "%-8s peak %.0f GFLOP/s; products %.0f%% of it (logits %.0f%%, input %.0f%%, weight %.0f%%); "
      "head %.2fx its products\n",
      std::string(name_of(dtype)).c_str(), peak / 1e9, 300 * at_peak / products,
      100 * at_peak / seconds[1], 100 * at_peak / seconds[2], 100 * at_peak / seconds[3],
      seconds[4] / products);
}

}  // namespace
}  // namespace softlane::cpu::SOFTLANE_ISA

// NOLINTNEXTLINE(bugprone-exception-escape): a bad argument may end the program
int main(int count, char** arguments) {
  if (count != 4) {
    std::puts("The arguments are the tokens, the features and the classes.");
    return 2;
  }
  for (const softlane::DType dtype : {softlane::DType::kBFloat16, softlane::DType::kFloat32}) {
    softlane::cpu::SOFTLANE_ISA::report(dtype, std::stoll(arguments[1]), std::stoll(arguments[2]),
                                        std::stoll(arguments[3]));
  }
}
