#include "support/heads.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/cross_entropy.h"
#include "ops/softmax.h"
#include "support/formats.h"
#include "support/plan_shapes.h"
#include "support/pools.h"

namespace softlane::test {
namespace {

using std::int64_t;
using Exact = long double;

std::vector<Dims> shapes_for(DType dtype) {
  std::vector<Dims> shapes = {{40, 1}, {37, 37}, {70, 131}, {3, 2 * core::kBlockClasses + 77}};
  if (!tests_run_on_gpu()) {
    shapes.push_back({1, 70000});
    shapes.push_back({2, 21, 19});
    shapes.push_back({3, 197, 5});
    return shapes;
  }
  // Halves are staged as floats, and so change tier where floats do.
  shapes.push_back({9, 520});
  for (const Dims& shape : one_of_each_tier(dtype == DType::kFloat64 ? dtype : DType::kFloat32)) {
    shapes.push_back(shape);
  }
  return shapes;
}

/// Rounds to the type that the case is computed in.
double computed(const Case& c, double x) {
  return c.dtype == DType::kFloat64 ? x : static_cast<float>(x);
}

void check_masks(const Case& c, double scale, std::optional<DType> mask_type, bool causal) {
  const Indexer at(c.shape);
  Inputs in = make_inputs(c);
  Values mask(in.first.size(), 0);
  for (int64_t row = 0; mask_type && row < at.rows; ++row) {
    for (int64_t k = 0; k < at.classes; ++k) {
      const bool hides = row % 5 == 3 || (k + row) % 7 == 2 || (row % 2 == 0 && k > at.classes / 3);
      mask[at(row, k)] = hides ? -HUGE_VAL : (mask_type == DType::kBool ? 0 : k % 9 * 0.25);
      if (hides) in.first[at(row, k)] = std::nan("");
    }
  }
  Values stored = mask;
  for (double& x : stored) x = mask_type == DType::kBool ? static_cast<double>(x == 0) : x;
  const Array x(c.dtype, c.shape, c.input, in.first);
  const DType type = mask_type.value_or(c.dtype);
  const Array bytes(type == DType::kBool ? DType::kUInt8 : type, c.shape,
                    c.others.value_or(Placement{}), stored);
  const View mask_view(bytes.view().data(), type, c.shape, bytes.view().strides(), test_device());
  const Array out(c.dtype, c.shape, {.at_start = c.input.at_start});
  BackwardsPool pool(3);
  Workspace workspace;
  ops::masked_softmax(x, out, 1, {scale, mask_type ? &mask_view : nullptr, causal},
                      {&pool, &workspace});

  in.first = x.values();
  Outputs got{out.values(), {}};
  for (int64_t row = 0; row < at.rows; ++row) {
    bool is_empty = mask_type || causal;
    for (int64_t k = 0; k < at.classes; ++k) {
      double& z = in.first[at(row, k)];
      const bool hides = std::isinf(mask[at(row, k)]) || (causal && k > row);
      z = hides ? -HUGE_VAL : computed(c, computed(c, z * computed(c, scale)) + mask[at(row, k)]);
      is_empty = is_empty && z == -HUGE_VAL;
    }
    // Such a row is zeros, where the contract for plain softmax has NaN.
    for (int64_t k = 0; is_empty && k < at.classes; ++k) {
      double& result = got.elements[at(row, k)];
      result = result == 0 ? std::nan("") : 1;
    }
  }
  expect_results(c, in, got);
}

/// What some classes of a row come to under their own softmax.
struct Softmax {
  Softmax(const std::vector<Exact>& z, int64_t first, int64_t end)
      : argmax(std::max_element(z.begin() + first, z.begin() + end) - z.begin()) {
    Exact sum = 0;
    for (int64_t k = first; k < end; ++k) sum += std::exp(static_cast<double>(z[k] - z[argmax]));
    log_sum = z[argmax] + std::log(sum);
  }

  int64_t argmax;
  Exact log_sum;
};

/// A loss with extras, whole and as two shards, against the textbook.
class ExtrasCheck {
 public:
  ExtrasCheck(const Case& c, const ops::LossExtras& extras)
      : case_(c), extras_(extras), at_(c.shape), in_(make_inputs(c)), cut_(at_.classes / 3) {
    const Dims batch = batch_shape(c.shape);
    const DType wide = c.dtype == DType::kFloat64 ? c.dtype : DType::kFloat32;
    const bool is_dense = c.op == Op::kDenseLoss;
    const Array x(c.dtype, c.shape, c.input, in_.first);
    const Array target(is_dense ? c.dtype : DType::kInt64, is_dense ? c.shape : batch, {},
                       in_.second);
    const Array weight(wide, c.shape[1], {}, in_.class_weight);
    const Array upstream(wide, batch, {}, in_.grad_output);
    in_.first = x.values();
    if (is_dense) in_.second = target.values();
    if (!in_.class_weight.empty()) in_.class_weight = weight.values();
    in_.grad_output = upstream.values();

    ops::LossOptions options{.reduction = ops::Reduction::kNone,
                             .label_smoothing = c.loss.smoothing};
    if (!in_.class_weight.empty()) options.weight = weight.view();
    BackwardsPool pool(3);
    const auto run = [&](const View& logits, const ops::LossExtras& own, const MutableView* loss,
                         const MutableView* grad, const View* statistics) {
      Workspace workspace;
      ops::run(
          {"heads", logits, target, options, loss, grad, &upstream.view(), statistics, {}, {}, own},
          {&pool, &workspace});
    };

    Dims columns = batch;
    columns.push_back(extras.entropy ? 4 : 2);
    const Array loss(wide, batch);
    const Array statistics(wide, columns);
    const Array grad(c.dtype, c.shape);
    run(x, extras, &loss.view(), extras.entropy ? nullptr : &grad.view(), &statistics.view());
    losses_ = loss.values();
    // The backward pass takes is_argmax's place for the entropy's gradient, and so has 0 or 1.
    statistics_ = statistics.values();
    if (extras.entropy) run(x, extras, nullptr, &grad.view(), &statistics.view());
    gradients_.push_back(grad.values());
    if (is_dense || cut_ == 0) return;

    const Array shard_grad(c.dtype, c.shape);
    for (const auto& [first, end] : {std::pair<int64_t, int64_t>(0, cut_), {cut_, at_.classes}}) {
      ops::LossExtras own = extras;
      own.first_class = first;
      own.all_classes = at_.classes;
      const MutableView part = classes_of(shard_grad, first, end);
      run(classes_of(x, first, end), own, nullptr, &part, &statistics.view());
      own.z_loss = 0;
      own.entropy = false;
      run(classes_of(x, first, end), own, &loss.view(), nullptr, nullptr);
      shard_losses_.push_back(loss.values());
    }
    gradients_.push_back(shard_grad.values());
  }

  void check() const {
    for (int64_t row = 0; row < at_.rows; ++row) {
      if (case_.op == Op::kDenseLoss || in_.second[row] >= 0) {
        check_row(row);
        continue;
      }
      expect("an ignored loss", row, losses_[row], 0, 0);
      for (const Values& gradient : gradients_) {
        expect("an ignored gradient", row, gradient[at_(row, at_.classes - 1)], 0, 0);
      }
    }
  }

 private:
  static MutableView classes_of(const MutableView& view, int64_t first, int64_t end) {
    Dims shape = view.shape();
    shape[1] = end - first;
    const int64_t offset = first * view.strides()[1] * static_cast<int64_t>(size_of(view.dtype()));
    return {static_cast<std::byte*>(view.data()) + offset, view.dtype(), shape, view.strides(),
            view.device()};
  }

  /// Logits stay below 16 in size, and the load step may be off by 4 ULP of them.
  void expect(const char* what, int64_t row, double got, Exact exact, Exact size,
              double rounding = 0) const {
    const double unit = case_.dtype == DType::kFloat64 ? 0x1p-53 : 0x1p-24;
    if (std::abs(got - exact) <= 128 * unit * size + rounding) return;
    throw Broken(case_, what + (" of row " + std::to_string(row)) + " is " + std::to_string(got) +
                            ", not " + std::to_string(exact));
  }

  void check_row(int64_t row) const {
    const auto [scale, cap] = extras_.scaling;
    const bool is_dense = case_.op == Op::kDenseLoss;
    const auto label = is_dense ? -1 : static_cast<int64_t>(in_.second[row]);
    const auto weight = [&](int64_t k) {
      return in_.class_weight.empty() ? 1 : in_.class_weight[k];
    };
    std::vector<Exact> z(at_.classes);
    std::vector<Exact> mass(at_.classes);
    for (int64_t k = 0; k < at_.classes; ++k) {
      const double x = in_.first[at_(row, k)];
      z[k] = scale * (cap != 0 ? cap * std::tanh(x / cap) : x);
      const double share = is_dense ? in_.second[at_(row, k)] : static_cast<double>(k == label);
      mass[k] = weight(k) * ((1 - case_.loss.smoothing) * share +
                             case_.loss.smoothing / static_cast<double>(at_.classes));
    }
    const Exact all_mass = std::accumulate(mass.begin(), mass.end(), Exact{0});
    const auto loss_of = [&](int64_t first, int64_t end) {
      const Softmax own(z, first, end);
      Exact loss = 0;
      for (int64_t k = first; k < end; ++k) loss += mass[k] * (own.log_sum - z[k]);
      return loss;
    };
    const Softmax all(z, 0, at_.classes);
    const Exact z_weight = extras_.z_loss * (is_dense ? 1 : weight(label));
    const Exact loss = loss_of(0, at_.classes) + z_weight * all.log_sum * all.log_sum;
    expect("the loss", row, losses_[row], loss, all_mass + z_weight);
    for (std::size_t i = 0; i < shard_losses_.size(); ++i) {
      const Exact own = i == 0 ? loss_of(0, cut_) : loss_of(cut_, at_.classes);
      expect("a shard's loss", row, shard_losses_[i][row], own, all_mass);
    }

    const auto p = [&](int64_t k) { return std::exp(static_cast<double>(z[k] - all.log_sum)); };
    Exact entropy = 0;
    double entropy_grad = 0;
    if (extras_.entropy) {
      for (int64_t k = 0; k < at_.classes; ++k) entropy += p(k) * (all.log_sum - z[k]);
      entropy_grad = all.argmax == label ? 1 : 0;
      expect("the entropy", row, statistics_[4 * row + 2], entropy, 1);
      expect("is_argmax", row, statistics_[4 * row + 3], entropy_grad, 0);
    }
    const Exact pull = all_mass + 2 * z_weight * all.log_sum;
    for (int64_t k = 0; k < at_.classes; ++k) {
      const Exact t = cap != 0 ? z[k] / (scale * cap) : 0;
      const Exact exact = scale * (1 - t * t) *
                          (in_.grad_output[row] * (pull * p(k) - mass[k]) +
                           entropy_grad * p(k) * (all.log_sum - z[k] - entropy));
      const Exact size =
          std::abs(in_.grad_output[row]) * ((all_mass + 4 * z_weight) * p(k) + mass[k]) +
          16 * entropy_grad * p(k);
      const double rounding =
          is_half(case_.dtype) ? ulp(case_.dtype, static_cast<double>(exact)) : 0;
      for (const Values& gradient : gradients_) {
        expect("a gradient", row, gradient[at_(row, k)], exact, size, rounding);
      }
    }
  }

  const Case& case_;
  const ops::LossExtras& extras_;
  Indexer at_;
  Inputs in_;
  /// The first class of the second shard.
  int64_t cut_;
  Values losses_;
  Values statistics_;
  std::vector<Values> shard_losses_;
  std::vector<Values> gradients_;
};

}  // namespace

void holds_with_masks(const Case& base) {
  auto turn = static_cast<unsigned>(base.dtype);
  for (const Dims& shape : shapes_for(base.dtype)) {
    for (const std::optional<DType> mask : {std::optional<DType>(), {DType::kBool}, {base.dtype}}) {
      Case c = base;
      c.shape = shape;
      c.logits = ++turn % 4 == 0 ? Logits::kMaskedByInfinity : Logits::kNormal;
      c.input = {turn % 5 == 0 ? Layout::kPaddedRows : Layout::kDense};
      check_masks(c, turn % 4 == 1 ? 1 : 0.3, mask, shape.size() == 2 && turn % 2 == 1);
    }
  }
  // A mask's packs may be whole, skewed against those of the logits, strided or misaligned.
  for (const DType mask :
       {DType::kBool, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const Placement place : {Placement{.at_start = true}, Placement{Layout::kPaddedRows},
                                  Placement{Layout::kReversed}, Placement{.gap = 1}}) {
      for (const Dims& shape : {Dims{8, 72}, Dims{4, 1203}}) {
        Case c = base;
        c.shape = shape;
        c.input = {.at_start = true};
        c.others = place;
        check_masks(c, 0.3, mask, ++turn % 3 == 0);
      }
    }
  }
}

void holds_with_extras(const Case& base) {
  auto turn = static_cast<unsigned>(base.dtype);
  for (const Dims& shape : shapes_for(base.dtype)) {
    for (const bool entropy : {false, true}) {
      if (entropy && base.op == Op::kDenseLoss) continue;
      Case c = base;
      c.shape = shape;
      c.seed = turn += entropy ? 4 : 3;
      // The second has many equal maxima.
      c.logits = entropy && turn % 3 == 0 ? Logits::kTwoValued : Logits::kNormal;
      c.loss = {.smoothing = !entropy && turn % 3 != 0 ? 0.1 : 0,
                .class_weights = turn % 5 < 2,
                .ignores = true,
                .grad_output = true};
      const ops::LossExtras extras{.scaling = {turn % 4 < 2 ? 1 : 0.6, turn % 2 == 0 ? 0 : 7.0},
                                   .z_loss = entropy ? 0 : 0.05,
                                   .entropy = entropy};
      ExtrasCheck(c, extras).check();
    }
    if (base.op == Op::kDenseLoss) continue;
    // With a load step and nothing else, a GPU has other kernels. Many logits exceed this cap.
    Case c = base;
    c.shape = shape;
    c.seed = ++turn;
    c.loss = {.ignores = true, .grad_output = true};
    const ops::LossExtras extras{.scaling = {0.6, turn / 2 % 2 == 0 ? 0 : 4.0}};
    ExtrasCheck(c, extras).check();
  }
}

}  // namespace softlane::test
