#include <cmath>
#include <sstream>

#include "cpu/backend.h"
#include "ops/head/matrices.h"
#include "support/formats.h"
#include "support/linear.h"
#include "support/plan_sweep.h"
#include "support/pools.h"
#include "support/random.h"

namespace softlane::test {
namespace {

struct ProductCase {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  DType precision;
};

Placement any_placement(Random& random) {
  // The two layouts of real matrices come most often.
  const std::int64_t pick = random.below(10);
  const Layout usual = pick % 2 == 0 ? Layout::kDense : Layout::kTransposed;
  return {pick < 6 ? usual : kLayouts.at(random.below(kLayouts.size())),
          static_cast<int>(random.below(4) == 0 ? random.below(7) : 0), random.below(2) == 0};
}

Values normal_values(std::int64_t count, Random& random) {
  Values values(count);
  for (double& value : values) value = random.normal();
  return values;
}

void check_product(const ProductCase& c, Random& random) {
  const auto [m, n, k, precision] = c;
  const DType wide = ops::head::sum_dtype(precision);
  // An operand may be float32 and rounded as it is read, as under autocast.
  const auto operand = [&](std::int64_t rows) {
    return Array(random.below(3) == 0 ? wide : precision, {rows, k}, any_placement(random),
                 normal_values(rows * k, random));
  };
  const Array a = operand(m);
  const Array b = operand(n);
  const Values left = Array(precision, {m, k}, {}, a.values()).values();
  const Values right = Array(precision, {n, k}, {}, b.values()).values();

  enum Addend : std::uint8_t { kNone, kBias, kOther, kItself };
  const auto addend = static_cast<Addend>(random.below(4));
  const Array added(wide, {addend == kBias ? 1 : m, n}, any_placement(random),
                    normal_values(addend == kBias ? n : m * n, random));
  const Values before = added.values();
  const DType out_dtype = addend == kItself || random.below(2) == 0 ? wide : precision;
  const Placement placement = any_placement(random);
  const auto multiply = [&](int threads) {
    Array out(out_dtype, {m, n}, placement, addend == kItself ? before : Values());
    core::StridedMatrix from = ops::head::matrix_of(addend == kItself ? out.view() : added.view());
    from.rows = m;
    if (addend == kBias) from.row_stride = 0;
    BackwardsPool pool(threads);
    cpu::run(core::ProductProblem{{ops::head::matrix_of(a.view()), precision},
                                  {ops::head::matrix_of(b.view()), precision},
                                  ops::head::matrix_of(out.view()),
                                  addend == kNone ? core::StridedMatrix{} : from},
             {.threads = &pool});
    return out;
  };
  const auto fail = [&](const auto&... parts) {
    std::ostringstream text;
    text << c.m << " x " << c.n << " x " << c.k << ": ";
    (text << ... << parts);
    throw Broken(text.str());
  };

  const Array out = multiply(1);
  const Values found = out.values();
  for (std::int64_t i = 0; i < m * n; ++i) {
    long double sum = addend == kNone ? 0 : before[addend == kBias ? i % n : i];
    long double size = std::abs(sum);
    for (std::int64_t j = 0; j < k; ++j) {
      const long double term = static_cast<long double>(left[i / n * k + j]) * right[i % n * k + j];
      sum += term;
      size += std::abs(term);
    }
    // Roundings add up as the root of their number. A float16 may be subnormal.
    const long double bound = (2 + std::sqrt(k)) * unit_roundoff(wide) * size +
                              unit_roundoff(out_dtype) * std::abs(sum) +
                              (out_dtype == DType::kFloat16 ? 0x1p-25 : 0);
    if (!(std::abs(found[i] - sum) <= bound))
      fail("element ", i, " is ", found[i], ", but must be ", sum);
  }
  if (!out.gaps_are_intact()) fail("it wrote outside the result");
  const int threads = 2 + static_cast<int>(random.below(6));
  if (multiply(threads).bytes() != out.bytes()) fail(threads, " threads give other bits");
}

}  // namespace

void multiplies_at_every_remainder(const Case& base) {
  Random random(26);
  cpu::tuning::Thresholds lowered;
  lowered.product_row_bytes = 128;
  lowered.product_block_bytes = 4096;
  lowered.task_rows = 112;
  lowered.task_columns = 100;
  lowered.slice_depth = 32;
  lowered.products_per_thread = lowered.elements_per_thread = 1;
  for (const bool is_lowered : {false, true}) {
    cpu::tuning::Thresholds own = is_lowered ? lowered : cpu::tuning::Thresholds{};
    for (std::int64_t size = 0; size <= 110; ++size) {
      // A CPU that multiplies pairs takes the other way too.
      own.multiplies_pairs = size % 4 == 3 ? std::optional(false) : std::nullopt;
      const WithThresholds in_force(own);
      const auto any = [&](std::int64_t most) { return 1 + random.below(most); };
      check_product({size, any(60), any(70), base.dtype}, random);
      check_product({any(45), size, any(70), base.dtype}, random);
      check_product({any(45), any(60), size, base.dtype}, random);
      check_product({any(4), any(110), size, base.dtype}, random);
    }
    own.multiplies_pairs = std::nullopt;
    const WithThresholds in_force(own);
    for (int turn = 0; turn < 3; ++turn) {
      check_product({130, 210, 70, base.dtype}, random);
      check_product({50, 200, 900, base.dtype}, random);
      for (const std::int64_t rows : {1, 7, 29}) check_product({rows, 9, 4500, base.dtype}, random);
    }
  }
}

}  // namespace softlane::test
