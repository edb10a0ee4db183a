// The C interface, through its shared library.
#include "softlane/c_api.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>

namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;
using Three = std::array<double, 3>;

constexpr std::int64_t kThree[] = {3};

softlane_array row_of(void* data, int dtype = SOFTLANE_FLOAT64) {
  return {data, dtype, 1, kThree, nullptr, SOFTLANE_CPU, 0};
}
softlane_array scalar_of(void* data, int dtype = SOFTLANE_FLOAT64) {
  return {data, dtype, 0, nullptr, nullptr, SOFTLANE_CPU, 0};
}
auto is_near(const Three& values) { return Pointwise(DoubleNear(1e-14), values); }

class FromC : public testing::Test {
 protected:
  // Their probabilities are 1/8, 2/8 and 5/8.
  Three logits_ = {0, std::log(2.0), std::log(5.0)};
  Three values_ = {};
  double number_ = 0;
  std::int64_t label_ = 1;
  softlane_array x_ = row_of(logits_.data());
  softlane_array out_ = row_of(values_.data());
  softlane_array result_ = scalar_of(&number_);
  softlane_array target_ = scalar_of(&label_, SOFTLANE_INT64);
};

TEST_F(FromC, ADecodingHeadWithPenalties) {
  double swaps[] = {0, 0, 1, 0, 1, 0, 1, 0, 0};
  const std::int64_t shape[] = {3, 3};
  const softlane_array weight = {swaps, SOFTLANE_FLOAT64, 2, shape, nullptr, SOFTLANE_CPU, 0};
  softlane_decoding_head* head = nullptr;
  EXPECT_EQ(softlane_decoding_head_logits(head, &x_, &out_, nullptr), SOFTLANE_VALUE_ERROR);
  softlane_decoding_options scaled = SOFTLANE_DECODING_DEFAULTS;
  scaled.scale = 2;
  ASSERT_EQ(softlane_decoding_head_create(&head, &weight, nullptr, &scaled, nullptr), SOFTLANE_OK);
  EXPECT_EQ(softlane_decoding_head_logits(head, &x_, &out_, nullptr), SOFTLANE_OK);
  EXPECT_THAT(values_, is_near({std::log(25.0), std::log(4.0), 0}));
  std::int64_t tokens[3] = {};
  const softlane_array best = row_of(tokens, SOFTLANE_INT64);
  EXPECT_EQ(softlane_decoding_head_top_logits(head, &x_, &out_, &best, nullptr), SOFTLANE_OK);
  EXPECT_THAT(tokens, ElementsAre(0, 1, 2));
  softlane_sampling_options options = SOFTLANE_SAMPLING_DEFAULTS;
  tokens[2] = -1;
  options.temperature = 0;
  options.history = &best;
  options.presence_penalty = 4;
  EXPECT_EQ(softlane_decoding_head_sample(head, &x_, &target_, nullptr, &options, nullptr),
            SOFTLANE_OK);
  EXPECT_EQ(label_, 2);
  softlane_decoding_head_destroy(head);
}

TEST_F(FromC, TheSoftmaxFamily) {
  Three first = {1, 0, 0};
  const softlane_array grad = row_of(first.data());
  ASSERT_EQ(softlane_softmax(&x_, &out_, -1, nullptr, nullptr), SOFTLANE_OK);
  EXPECT_THAT(values_, is_near({0.125, 0.25, 0.625}));
  ASSERT_EQ(softlane_softmax_backward(&grad, &out_, &out_, -1, 64, nullptr), SOFTLANE_OK);
  EXPECT_THAT(values_, is_near({7, -2, -5}));
  ASSERT_EQ(softlane_log_softmax(&x_, &out_, 0, nullptr), SOFTLANE_OK);
  ASSERT_EQ(softlane_log_softmax_backward(&grad, &out_, &out_, 0, nullptr), SOFTLANE_OK);
  EXPECT_THAT(values_, is_near({0.875, -0.25, -0.625}));
  softlane_logsumexp_options options = SOFTLANE_LOGSUMEXP_DEFAULTS;
  options.scale = 2;
  ASSERT_EQ(softlane_logsumexp(&x_, &result_, 0, &options, nullptr), SOFTLANE_OK);
  EXPECT_NEAR(number_, std::log(30.0), 1e-14);
}

TEST_F(FromC, TheLosses) {
  ASSERT_EQ(softlane_cross_entropy(&x_, &target_, &result_, &out_, nullptr, nullptr), SOFTLANE_OK);
  EXPECT_NEAR(number_, std::log(4.0), 1e-14);
  EXPECT_THAT(values_, is_near({0.125, -0.75, 0.625}));
  ASSERT_EQ(softlane_token_logprobs(&x_, &target_, &result_, nullptr, nullptr, nullptr),
            SOFTLANE_OK);
  EXPECT_NEAR(number_, -std::log(4.0), 1e-14);
  Three halves = {0, 0, -HUGE_VAL};
  const softlane_array teacher = row_of(halves.data());
  ASSERT_EQ(softlane_distillation_loss(&x_, &teacher, &result_, &out_, nullptr, nullptr),
            SOFTLANE_OK);
  EXPECT_NEAR(number_, std::log(8.0) / 2, 1e-14);
  EXPECT_THAT(values_, is_near({-0.375, -0.25, 0.625}));
}

TEST_F(FromC, TheHeads) {
  // The hidden state is 1, so the weight's column is the logits.
  const std::int64_t column[] = {3, 1};
  double one = 1;
  const softlane_array state = {&one, SOFTLANE_FLOAT64, 1, column + 1, nullptr, SOFTLANE_CPU, 0};
  const softlane_array weight = {logits_.data(), SOFTLANE_FLOAT64, 2, column,
                                 nullptr,        SOFTLANE_CPU,     0};
  softlane_array grad = weight;
  grad.data = values_.data();
  softlane_linear layer = SOFTLANE_LINEAR_DEFAULTS;
  layer.input = &state;
  layer.weight = &weight;
  softlane_linear teacher = layer;
  layer.grad_weight = &grad;
  ASSERT_EQ(softlane_linear_cross_entropy(&layer, &target_, &result_, nullptr, nullptr),
            SOFTLANE_OK);
  EXPECT_NEAR(number_, std::log(4.0), 1e-14);
  EXPECT_THAT(values_, is_near({0.125, -0.75, 0.625}));
  ASSERT_EQ(softlane_linear_token_logprobs(&layer, &target_, &result_, nullptr, nullptr, nullptr),
            SOFTLANE_OK);
  EXPECT_NEAR(number_, -std::log(4.0), 1e-14);
  EXPECT_THAT(values_, is_near({-0.125, 0.75, -0.625}));

  std::array<std::int64_t, 3> picks = {2, -100, 0};
  Three logprobs{};
  const softlane_array index = row_of(picks.data(), SOFTLANE_INT64);
  const softlane_array gathered = row_of(logprobs.data());
  ASSERT_EQ(softlane_linear_gather_logprobs(&layer, &index, &gathered, nullptr, nullptr),
            SOFTLANE_OK);
  EXPECT_THAT(logprobs, is_near({std::log(0.625), 0, std::log(0.125)}));

  Three uniform = {0, -std::log(2.0), -std::log(5.0)};
  const softlane_array bias = row_of(uniform.data());
  teacher.bias = &bias;
  ASSERT_EQ(softlane_linear_distillation_loss(&layer, &teacher, &result_, nullptr, nullptr),
            SOFTLANE_OK);
  EXPECT_THAT(values_, is_near({0.125 - 1.0 / 3, 0.25 - 1.0 / 3, 0.625 - 1.0 / 3}));
  EXPECT_EQ(softlane_linear_distillation_loss(&layer, nullptr, &result_, nullptr, nullptr),
            SOFTLANE_VALUE_ERROR);
  EXPECT_THAT(softlane_last_error(), HasSubstr("teacher is null"));
}

TEST_F(FromC, Selection) {
  softlane_sampling_options options = SOFTLANE_SAMPLING_DEFAULTS;
  options.top_ks = &target_;
  ASSERT_EQ(softlane_filter_logits(&x_, &out_, &options, nullptr), SOFTLANE_OK);
  EXPECT_THAT(values_, ElementsAre(-HUGE_VAL, -HUGE_VAL, logits_[2]));
  std::array<std::int64_t, 3> order{};
  const softlane_array indices = row_of(order.data(), SOFTLANE_INT64);
  ASSERT_EQ(softlane_top_logprobs(&x_, &out_, &indices, nullptr, nullptr), SOFTLANE_OK);
  EXPECT_THAT(order, ElementsAre(2, 1, 0));
}

TEST_F(FromC, AShorterStructKeepsTheDefaultsOfItsMissingFields) {
  softlane_sampling_options options = SOFTLANE_SAMPLING_DEFAULTS;
  options.size = offsetof(softlane_sampling_options, top_p);
  options.top_k = 1;
  options.top_p = -5;
  ASSERT_EQ(softlane_sample(&x_, &target_, nullptr, &options, nullptr), SOFTLANE_OK);
  EXPECT_EQ(label_, 2);
}

TEST_F(FromC, AFaultIsAStatusAndAMessage) {
  const auto expect = [](softlane_status found, softlane_status status, const char* message) {
    EXPECT_EQ(found, status);
    EXPECT_THAT(softlane_last_error(), HasSubstr(message));
  };
  expect(softlane_log_softmax(nullptr, &out_, 0, nullptr), SOFTLANE_VALUE_ERROR, "x is null");
  expect(softlane_log_softmax(&x_, &out_, 1, nullptr), SOFTLANE_INDEX_ERROR, "dim");
  expect(softlane_set_num_threads(0), SOFTLANE_VALUE_ERROR, "set_num_threads");
  const softlane_softmax_options cleared{};
  expect(softlane_softmax(&x_, &out_, 0, &cleared, nullptr), SOFTLANE_VALUE_ERROR, "size 0");
  x_.dtype = 99;
  expect(softlane_log_softmax(&x_, &out_, 0, nullptr), SOFTLANE_TYPE_ERROR, "x has dtype 99");
  x_ = row_of(nullptr);
  expect(softlane_log_softmax(&x_, &out_, 0, nullptr), SOFTLANE_VALUE_ERROR, "x is no array");
  x_.device_type = 7;
  expect(softlane_log_softmax(&x_, &out_, 0, nullptr), SOFTLANE_DEVICE_ERROR, "device_type 7");
  EXPECT_THAT(values_, ElementsAre(0, 0, 0));
}

}  // namespace
