// When a DecodingHead screens, and what it and the penalties refuse. The contract's clauses hold
// their values.
#include "softlane/decoding.h"

#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "cpu/tuning.h"
#include "support/decoding.h"
#include "support/random.h"

namespace softlane::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Decoding : public testing::Test {
 protected:
  static constexpr std::int64_t kClasses = 8200;
  static constexpr std::int64_t kFeatures = 128;

  Decoding() {
    Random random(0);
    for (float& x : weights) x = static_cast<float>(random.normal());
  }
  ~Decoding() override { cpu::tuning::thresholds = {}; }

  View weight() const { return {weights.data(), {kClasses, kFeatures}}; }

  /// Returns whether it was screened. The hidden state is class 7's weights.
  bool draw(const ops::DecodingHead& head, const ops::Filters& filters) {
    const std::int64_t before = head.statistics().screened_calls;
    head.sample(View(&weights[7 * kFeatures], kFeatures), MutableView(&token, Dims()), {}, filters,
                {});
    return head.statistics().screened_calls > before;
  }

  std::vector<float> weights = std::vector<float>(kClasses * kFeatures);
  std::int64_t token = -1;
};

TEST_F(Decoding, ASmallerBoundBreaksTheContract) {
  EXPECT_NO_THROW(decodes_random_cases(Case{}));
  cpu::tuning::thresholds.margin_factor = 0.02F;
  EXPECT_ANY_THROW(decodes_random_cases(Case{}));
}

TEST_F(Decoding, ScreensWhereABoundCanHelp) {
  const ops::DecodingHead head(weight());
  EXPECT_LE(head.statistics().copy_bytes, weights.size() * 11 / 10);
  EXPECT_TRUE(draw(head, {.temperature = 0.0}));
  EXPECT_EQ(token, 7);
  EXPECT_TRUE(draw(head, {.top_k = 50, .top_p = 0.9}));
  EXPECT_TRUE(draw(head, {.min_p = 0.1}));
  EXPECT_FALSE(draw(head, {.top_p = 0.9}));
  // Every class has this share, so the scan is wasted. Once a center has not helped, the next calls
  // go without it.
  EXPECT_FALSE(draw(head, {.temperature = 1e3, .min_p = 0.1}));
  EXPECT_FALSE(draw(head, {.temperature = 1e3, .min_p = 0.1}));
  for (int i = 0; i < 7; ++i) EXPECT_FALSE(draw(head, {.temperature = 0.0}));
  EXPECT_TRUE(draw(head, {.temperature = 0.0}));
}

TEST_F(Decoding, ACommonPartOfTheHiddenStatesIsTakenOut) {
  // No class has the first feature, so it adds only to the bounds.
  for (std::int64_t c = 0; c < kClasses; ++c) weights[c * kFeatures] = 0;
  const ops::DecodingHead head(weight());
  for (std::int64_t c = 0; c < 9; ++c) {
    std::vector<float> hidden(&weights[c * kFeatures], &weights[(c + 1) * kFeatures]);
    hidden[0] = static_cast<float>(5000 + 100 * c);
    head.sample(View(hidden.data(), kFeatures), MutableView(&token, Dims()), {},
                {.temperature = 0.0}, {});
    EXPECT_EQ(token, c);
  }
  EXPECT_EQ(head.statistics().screened_calls, 8);
}

TEST_F(Decoding, ASuppressedClassSetsNoThreshold) {
  std::vector<float> bias(kClasses, -HUGE_VALF);
  bias[4000] = 0;
  EXPECT_TRUE(
      draw(ops::DecodingHead(weight()), {.top_k = 5, .logit_bias = View(bias.data(), kClasses)}));
  EXPECT_EQ(token, 4000);
}

TEST_F(Decoding, OwnsItsWeightUntilAnUpdate) {
  ops::DecodingHead head(weight());
  weights[99] = NAN;
  EXPECT_TRUE(draw(head, {.temperature = 0.0}));
  head.update(weight());
  EXPECT_THAT([&] { draw(head, {.temperature = 0.0}); },
              ThrowsMessage<ValueError>(HasSubstr("logits has NaN")));
}

TEST_F(Decoding, RefusesBadArgumentsAndWritesNothing) {
  const ops::DecodingHead head(weight());
  const std::int64_t history[] = {3, kClasses};
  EXPECT_THAT(([&] { draw(head, {.top_k = 1, .history = View(history, 2)}); }),
              ThrowsMessage<IndexError>(
                  HasSubstr("history has 8200 in row 0, but logits has 8200 classes")));
  EXPECT_THAT([&] { draw(head, {.repetition_penalty = 0.0}); },
              ThrowsMessage<ValueError>(HasSubstr("repetition_penalty is 0")));
  EXPECT_THAT([&] { draw(head, {.bitmask = View(history, 2)}); },
              ThrowsMessage<TypeError>(HasSubstr("bitmask has dtype int64")));
  EXPECT_THAT(
      ([&] { head.sample(View(weights.data(), 5), MutableView(&token, Dims()), {}, {}, {}); }),
      ThrowsMessage<ValueError>(HasSubstr("hidden has shape (5,)")));
  EXPECT_THAT(([&] { return ops::DecodingHead(weight(), View(weights.data(), 3)); }),
              ThrowsMessage<ValueError>(HasSubstr("bias has shape (3,)")));
  EXPECT_EQ(token, -1);
}

}  // namespace
}  // namespace softlane::test
