// A DecodingHead: what it owns, its checks, and the choice between screening and the full product.
#include "softlane/decoding.h"

#include <algorithm>
#include <atomic>

#include "cpu/screening.h"
#include "cpu/tuning.h"
#include "ops/last_dim.h"
#include "ops/selection_call.h"
#include "softlane/cuda.h"

namespace softlane::ops {
namespace {

constexpr std::string_view kDecodingHead = "DecodingHead";

core::OutputSteps checked_steps(const DecodingOptions& options, DType precision) {
  // Their quotient has to be an ordinary float32 number too.
  check_range(kDecodingHead, "scale", options.scale);
  if (options.softcap) check_range(kDecodingHead, "softcap", *options.softcap);
  if (!is_floating(precision)) {
    core::fail<TypeError>(kDecodingHead, options.dtype ? "dtype is " : "weight has dtype ",
                          precision, ", but must be float16, bfloat16, float32 or float64");
  }
  return {options.scale, options.softcap.value_or(0),
          options.rounds_logits ? precision : DType::kFloat32};
}

}  // namespace

class DecodingHead::State {
 public:
  State(const View& weight, const DecodingOptions& options)
      : options_(options),
        precision_(options.dtype.value_or(weight.dtype())),
        steps_(checked_steps(options, precision_)),
        shape_(weight.shape()),
        owned_(kDecodingHead, weight.device(), defaults_, owner_context_) {
    if (shape_.size() != 2 || weight.numel() == 0) {
      core::fail<ValueError>(kDecodingHead, "weight has shape ", shape_,
                             ", but must be classes by features, with at least one of each");
    }
  }

  Device device() const { return owned_.device(); }

  void update(const View& weight, const std::optional<View>& bias, const Context& context) {
    const Named named_weight{"weight", &weight};
    const Named named_bias{"bias", or_null(bias)};
    check_operand(kDecodingHead, named_weight);
    check_operand(kDecodingHead, named_bias);
    check_devices(kDecodingHead, {named_weight, named_bias}, context);
    check_shape(kDecodingHead, named_weight, shape_, "the shape that the head was made with");
    check_shape(kDecodingHead, named_bias, classes(), "a value for each class");

    const head::Matrices matrices(kDecodingHead, device(), defaults_, context);
    const core::ProductOperand given{head::matrix_of(weight), precision_};
    const bool borrows = options_.borrows_weight && matrices.can_multiply(given.values, precision_);
    if (!borrows) make_room(weight_room_, precision_, classes(), shape_[1]);
    if (bias) make_room(bias_room_, head::sum_dtype(precision_), 1, cpu::Screen::padded(classes()));
    const core::ProductOperand next = borrows ? given : core::ProductOperand{weight_room_};
    if (device().type != DeviceType::kCpu || !cpu::Screen::suits(next)) {
      screen_.reset();
    } else if (!screen_) {
      screen_.emplace(classes(), shape_[1]);
    }

    weight_ = next;
    if (!borrows) matrices.copy({given, weight_room_});
    bias_ = bias ? bias_room_.with_columns(0, classes()) : core::StridedMatrix{};
    if (bias) matrices.copy({{head::matrix_of(*bias), precision_}, bias_});
    if (screen_) screen_->update(weight_, context);
    rest_ = 0;
  }

  View layout_of_logits(std::string_view op, const View& hidden) const {
    check_operand(op, {"hidden", &hidden});
    if (hidden.rank() == 0 || hidden.shape()[hidden.rank() - 1] != shape_[1]) {
      core::fail<ValueError>(op, "hidden has shape ", hidden.shape(),
                             ", but needs a last dim of the weight's ", shape_[1], " features");
    }
    Dims shape = without_last(hidden.shape());
    shape.push_back(classes());
    Dims strides = shape;
    std::ranges::fill(strides, 0);
    return {hidden.data(), head::sum_dtype(precision_), shape, strides, device()};
  }

  void logits(const View& hidden, const MutableView& out, const Context& context) const {
    constexpr std::string_view kOp = "logits";
    const View layout = layout_of_logits(kOp, hidden);
    const Named result{"out", &out};
    check_floating(kOp, {result});
    check_devices(kOp, {{"hidden", &hidden}, result}, context);
    check_shape(kOp, result, layout.shape(), "the shape of hidden with the classes last");
    check_overlap(kOp, result, {}, {{"hidden", &hidden}});

    head::Matrices matrices(kOp, device(), defaults_, context);
    const head::TokenRows rows(out);
    const auto size = static_cast<std::ptrdiff_t>(size_of(layout.dtype()));
    const bool is_direct = out.dtype() == layout.dtype() && rows.axis.is_uniform() &&
                           rows.matrix.column_stride == size &&
                           reinterpret_cast<std::uintptr_t>(out.data()) % size == 0 &&
                           matrices.can_multiply(rows.matrix, layout.dtype());
    const core::ProductProblem product =
        product_for(hidden, is_direct ? &rows.matrix : nullptr, matrices);
    matrices.multiply(product);
    core::PenaltyProblem steps;
    steps.logits = product.out;
    steps.steps = steps_;
    steps.repetition.number = 1;
    matrices.run(steps);
    if (!is_direct) matrices.copy({{product.out}, rows.matrix, {}, {&rows.axis}});
  }

  void select(const View& hidden, SelectionCall& call, const Context& context) const {
    head::Matrices matrices(core::op_name(call.problem().kind), device(), defaults_, context);
    const core::ProductProblem product = product_for(hidden, nullptr, matrices);
    call.penalties().logits = product.out;
    call.penalties().steps = steps_;
    if (screen_ && rest_ > 0) {
      --rest_;
    } else if (screen_) {
      const cpu::Screening outcome =
          cpu::select_screened(*screen_, {product, call.penalties(), call.problem()}, context);
      if (outcome == cpu::Screening::kDone) return void(++screened_calls_);
      if (outcome == cpu::Screening::kWasted) rest_ = cpu::tuning::thresholds.screening_rest;
    }
    matrices.multiply(product);
    call.run_in_place(matrices);
    ++full_calls_;
  }

  Statistics statistics() const {
    return {screened_calls_, full_calls_, screen_ ? screen_->bytes() : 0};
  }

 private:
  std::int64_t classes() const { return shape_[0]; }

  void check_operand(std::string_view op, Named operand) const {
    if (operand.view == nullptr) return;
    check_floating(op, {operand});
    if (operand.view->device() != device()) {
      core::fail<DeviceError>(op, operand.name, " is on ", operand.view->device(),
                              ", but must be on the head's device, ", device());
    }
    const DType dtype = operand.view->dtype();
    const bool mixes = options_.dtype && dtype != DType::kFloat64 && precision_ != DType::kFloat64;
    if (dtype != precision_ && !mixes) {
      core::fail<TypeError>(op, operand.name, " has dtype ", dtype, ", but must have the head's, ",
                            precision_);
    }
  }

  void make_room(core::StridedMatrix& room, DType dtype, std::int64_t rows, std::int64_t columns) {
    if (room.data != nullptr) return;
    // Without gaps between the rows, which a stream from memory would read too.
    const auto size = static_cast<std::ptrdiff_t>(size_of(dtype));
    room = {owned_.allocate(rows * columns * size), dtype, rows, columns, columns * size, size};
    // The memory outlives any caller's stream, and so comes from the default one.
    if (device().type == DeviceType::kCuda) cuda::synchronize(device().index);
  }

  /// Without `out`, the result goes to scratch memory.
  core::ProductProblem product_for(const View& hidden, const core::StridedMatrix* out,
                                   head::Matrices& matrices) const {
    const head::TokenRows given(hidden);
    const std::int64_t rows = given.matrix.rows;
    const core::StridedMatrix states = matrices.allocate(precision_, rows, shape_[1]);
    matrices.copy({{given.matrix, precision_}, states, {&given.axis}});
    core::StridedMatrix addend = bias_;
    addend.rows = rows;
    addend.row_stride = 0;
    return {
        {states},
        weight_,
        out != nullptr
            ? *out
            : matrices.allocate(head::sum_dtype(precision_), rows, cpu::Screen::padded(classes()))
                  .with_columns(0, classes()),
        addend,
        true};
  }

  DecodingOptions options_;
  DType precision_;
  core::OutputSteps steps_;
  Dims shape_;
  HeadOptions defaults_;
  Context owner_context_;
  head::Matrices owned_;
  core::StridedMatrix weight_room_;
  core::StridedMatrix bias_room_;
  core::ProductOperand weight_;
  /// Absent, or a row in the dtype of the sums.
  core::StridedMatrix bias_;
  std::optional<cpu::Screen> screen_;
  /// The calls that are still to go unscreened.
  mutable std::atomic<int> rest_ = 0;
  mutable std::atomic<std::int64_t> screened_calls_ = 0;
  mutable std::atomic<std::int64_t> full_calls_ = 0;
};

DecodingHead::DecodingHead(const View& weight, const std::optional<View>& bias,
                           const DecodingOptions& options, const Context& context)
    : state_(std::make_shared<State>(weight, options)) {
  update(weight, bias, context);
}

DecodingHead::DecodingHead(DecodingHead&&) noexcept = default;

DecodingHead& DecodingHead::operator=(DecodingHead&& other) noexcept {
  state_.swap(other.state_);
  return *this;
}

DecodingHead::~DecodingHead() {
  if (state_ == nullptr || state_->device().type != DeviceType::kCuda) return;
  // Any stream may still be reading its memory.
  const int device = state_->device().index;
  cuda::release_later(device, std::move(state_));
}

void DecodingHead::update(const View& weight, const std::optional<View>& bias,
                          const Context& context) {
  state_->update(weight, bias, context);
}

void DecodingHead::logits(const View& hidden, const MutableView& out,
                          const Context& context) const {
  state_->logits(hidden, out, context);
}

void DecodingHead::top_logits(const View& hidden, const MutableView& values,
                              const MutableView& indices, const Context& context) const {
  const View layout = layout_of_logits("top_logits", hidden);
  SelectionCall call(core::SelectionKind::kTopLogits, layout, {"values", &values},
                     {"indices", &indices}, context);
  call.set_top(1.0);
  state_->select(hidden, call, context);
}

void DecodingHead::sample(const View& hidden, const MutableView& token,
                          const std::optional<MutableView>& logprob, const Filters& filters,
                          const Randomness& randomness, const Context& context) const {
  const View layout = layout_of_logits("sample", hidden);
  SelectionCall call(core::SelectionKind::kSample, layout, {"logprob", or_null(logprob)},
                     {"token", &token}, context);
  call.set(filters);
  call.set(randomness);
  state_->select(hidden, call, context);
}

View DecodingHead::layout_of_logits(std::string_view op, const View& hidden) const {
  return state_->layout_of_logits(op, hidden);
}

DecodingHead::Statistics DecodingHead::statistics() const { return state_->statistics(); }

}  // namespace softlane::ops
