// A row's bits depend on its values, width and dtype, and on nothing else.
#include <algorithm>
#include <cstring>

#include "support/plan_shapes.h"
#include "support/suite.h"

namespace softlane::test {
namespace {

using Determinism = EachOpAndType;
SOFTLANE_FOR_OPS(Determinism, testing::ValuesIn(kOps));

bool same_bits(const Values& a, const Values& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0);
}

void expect_same(const Case& c, Inputs inputs, const Outputs& expected) {
  const Outputs got = run(c, inputs);
  EXPECT_TRUE(same_bits(got.elements, expected.elements) && same_bits(got.rows, expected.rows))
      << c;
}

TEST_P(Determinism, ForAnyNumberOfThreads) {
  for (const Dims& shape :
       {Dims{12000, 7}, Dims{700, 130}, Dims{1, 100003}, Dims{2, 21, 2100}, Dims{1, 30011, 3}}) {
    Case c = with_shape(shape);
    c.loss.reduction = ops::Reduction::kMean;
    c.workers = 1;
    Inputs inputs = make_inputs(c);
    const Outputs expected = run(c, inputs);
    for (const int workers : {0, 7}) {
      c.workers = workers;
      expect_same(c, inputs, expected);
    }
  }
}

TEST_P(Determinism, ForAnyLayoutAndAlignment) {
  for (const Dims& shape : {Dims{70, 11}, Dims{70, 151}, Dims{2, 51, 67}, Dims{9, 11, 5},
                            Dims{3, 211, 7}, Dims{1, core::kBlockClasses + 9, 17}}) {
    Case c = with_shape(shape);
    c.loss = all_options(Form::kFused, ops::Reduction::kNone);
    Inputs inputs = make_inputs(c);
    const Outputs expected = run(c, inputs);
    for (const Layout layout : kLayouts) {
      if (shape[1] > 1000 && layout != Layout::kPaddedRows && layout != Layout::kChannelsLast)
        continue;
      c.input = {layout, 3 + static_cast<int>(layout)};
      expect_same(c, inputs, expected);
    }
  }
}

TEST_P(Determinism, ForAnyOtherRows) {
  for (const Dims& shape : {Dims{70, 11}, Dims{70, 151}}) {
    const Case batch = with_shape(shape);
    Inputs inputs = make_inputs(batch);
    // A neighbour with a huge maximum sends its whole tile through the subtraction of an offset.
    if (!is_backward(batch.op)) inputs.first[3 * shape[1]] = 5000;
    const Outputs all = run(batch, inputs);
    for (std::int64_t row = 0; row < shape[0]; ++row) {
      const auto slice = [&](const Values& values) {
        const std::int64_t width = std::ssize(values) / shape[0];
        return Values(values.begin() + row * width, values.begin() + (row + 1) * width);
      };
      expect_same(with_shape({1, shape[1]}),
                  {slice(inputs.first), slice(inputs.second), {}, {}, {}},
                  {slice(all.elements), slice(all.rows)});
    }
  }
}

TEST(LargeBatches, GiveARowTheBitsThatItHasAlone) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat64}) {
    constexpr std::int64_t kWidth = 101;
    const auto row_bytes = static_cast<std::int64_t>(kWidth * size_of(dtype));
    // One row short of a whole number of groups.
    const std::int64_t rows = (cpu::tuning::Thresholds{}.few_rows_from_bytes / row_bytes + 4) | 3;
    const Case batch{
        .op = Op::kSoftmaxBackward, .dtype = dtype, .shape = {rows, kWidth}, .in_place = true};
    expect_contract(batch);
    Inputs inputs = make_inputs(batch);
    const Outputs all = run(batch, inputs);
    const auto last = [&](const Values& values) {
      return Values(values.end() - 7 * kWidth, values.end());
    };
    expect_same({.op = batch.op, .dtype = dtype, .shape = {7, kWidth}},
                {last(inputs.first), last(inputs.second), {}, {}, {}}, {last(all.elements), {}});
  }
}

}  // namespace
}  // namespace softlane::test
