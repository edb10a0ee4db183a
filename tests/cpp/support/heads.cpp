#include "support/heads.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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
  ops::scaled_softmax(x, out, 1,
                      {scale, mask_type ? std::optional(mask_view) : std::nullopt, causal},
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

/// The bias has one value for each class, for each row, or for each logit.
void check_bias(const Case& c, double scale, int bias_kind) {
  const Indexer at(c.shape);
  Inputs in = make_inputs(c);
  Dims shape = c.shape;
  for (std::size_t d = 0; d < shape.size() && bias_kind < 2; ++d) {
    if ((d == 1) == (bias_kind == 1)) shape[d] = 1;
  }
  Values bias(bias_kind == 0 ? at.classes : (bias_kind == 1 ? at.rows : in.first.size()));
  for (std::size_t i = 0; i < bias.size(); ++i)
    bias[i] = i % 11 == 5 ? -HUGE_VAL : i % 9 * 0.75 - 3;
  const Array x(c.dtype, c.shape, c.input, in.first);
  const Array stored(c.dtype, shape, {}, bias);
  const Array out(c.dtype, batch_shape(c.shape));
  BackwardsPool pool(3);
  Workspace workspace;
  ops::scaled_logsumexp(x, out, 1, {scale, stored.view()}, {&pool, &workspace});

  in.first = x.values();
  for (int64_t row = 0; row < at.rows; ++row) {
    for (int64_t k = 0; k < at.classes; ++k) {
      double& z = in.first[at(row, k)];
      const double added = bias[bias_kind == 0 ? k : (bias_kind == 1 ? row : at(row, k))];
      z = computed(c, computed(c, z * computed(c, scale)) + added);
    }
  }
  expect_results(c, in, {{}, out.values()});
}

/// A sum with factors of both signs is held to the sum of its terms' magnitudes.
void check_factors(const Case& c) {
  const Indexer at(c.shape);
  const Array x(c.dtype, c.shape, c.input, make_inputs(c).first);
  Values factors(at.rows * at.classes);
  for (std::size_t i = 0; i < factors.size(); ++i) factors[i] = i * 7 % 5 * 0.5 - 0.5;
  const Array out(DType::kFloat64, batch_shape(c.shape));
  const Array sign(DType::kFloat64, batch_shape(c.shape));
  ops::weighted_logsumexp(x, Array(c.dtype, c.shape, {}, factors), out, sign.view(), 1);

  const Values logits = x.values();
  const Values logs = out.values();
  const Values signs = sign.values();
  for (int64_t row = 0; row < at.rows; ++row) {
    Exact sum = 0;
    Exact size = 0;
    for (int64_t k = 0; k < at.classes; ++k) {
      const Exact term = factors[at(row, k)] * Exact{std::exp(logits[at(row, k)])};
      sum += term;
      size += std::abs(term);
    }
    const double got = signs[row] * std::exp(logs[row]);
    if (std::abs(got - sum) <= 32 * 0x1p-53 * size) continue;
    throw Broken(c, "the weighted sum of row " + std::to_string(row) + " is " +
                        std::to_string(got) + ", not " + std::to_string(sum));
  }
}

struct Extras {
  double temperature = 1;
  /// 0 for none.
  double softcap = 0;
  double z_loss = 0;
  bool entropy = false;
};

/// What one way of computing the loss has given.
struct Results {
  Values loss;
  Values entropy;
  Values correct;
  Values grad;
};

/// A loss with extras, whole and as two shards, against the textbook.
class ExtrasCheck {
 public:
  ExtrasCheck(const Case& c, const Extras& extras)
      : case_(c), extras_(extras), at_(c.shape), in_(make_inputs(c)) {
    const Dims batch = batch_shape(c.shape);
    const DType wide = c.dtype == DType::kFloat64 ? c.dtype : DType::kFloat32;
    const bool is_dense = c.op == Op::kDenseLoss;
    const Array x(c.dtype, c.shape, c.input, in_.first);
    const Array target(is_dense ? c.dtype : DType::kInt64, is_dense ? c.shape : batch, {},
                       in_.second);
    const Array weight(wide, c.shape[1], {}, in_.class_weight);
    const Array upstream(wide, batch, {}, in_.grad_output);
    Values entropy_grads(at_.rows);
    for (int64_t row = 0; row < at_.rows; ++row) entropy_grads[row] = entropy_grad(row);
    const Array entropy_upstream(wide, batch, {}, entropy_grads);
    in_.first = x.values();
    if (is_dense) in_.second = target.values();
    if (!in_.class_weight.empty()) in_.class_weight = weight.values();
    in_.grad_output = upstream.values();

    ops::LossOptions options{.reduction = ops::Reduction::kNone,
                             .label_smoothing = c.loss.smoothing,
                             .temperature = extras.temperature,
                             .z_loss = extras.z_loss};
    if (extras.softcap != 0) options.softcap = extras.softcap;
    if (!in_.class_weight.empty()) options.weight = weight.view();
    BackwardsPool pool(3);
    Workspace workspace;
    const Context context{&pool, &workspace};
    const auto shape_of = [&](ops::LossResult result) {
      return ops::loss_result_form(result, x, target, options).shape;
    };

    const int64_t cut = at_.classes / 3;
    for (const bool in_shards : {false, true}) {
      if (in_shards && (is_dense || cut == 0)) continue;
      const Array loss(wide, batch);
      const Array statistics(wide, shape_of(ops::LossResult::kStatistics));
      const Array entropy(wide, batch);
      const Array bytes(DType::kUInt8, batch, {}, Values(at_.rows, 7));
      const MutableView correct(bytes.view().data(), DType::kBool, batch, {}, test_device());
      const Array grad(c.dtype, c.shape);
      ops::LossResults results{.loss = &loss.view(), .statistics = &statistics.view()};
      ops::LossGradients gradients{.loss = &upstream.view()};
      if (extras.entropy) {
        results.entropy = &entropy.view();
        results.correct = &correct;
        gradients.entropy = &entropy_upstream.view();
      }
      const ops::SavedLoss saved{statistics.view(), results.entropy};

      if (in_shards) {
        const std::array<int64_t, 3> bounds = {0, cut, at_.classes};
        options.shard = {0, at_.classes, extras.entropy};
        Dims stacked = 2;
        for (const int64_t size : shape_of(ops::LossResult::kSummary)) stacked.push_back(size);
        const Array summaries(wide, stacked);
        for (int i = 0; i < 2; ++i) {
          options.shard->first_class = bounds[i];
          const MutableView own = slice_of(summaries, i);
          ops::loss_forward(classes_of(x, bounds[i], bounds[i + 1]), target, {.summary = &own},
                            options, {}, context);
        }
        ops::merge_shards(summaries, results, options, context);
        for (int i = 0; i < 2; ++i) {
          options.shard->first_class = bounds[i];
          ops::loss_backward(classes_of(x, bounds[i], bounds[i + 1]), target, saved, gradients,
                             classes_of(grad, bounds[i], bounds[i + 1]), options, context);
        }
      } else if (extras.entropy) {
        ops::loss_forward(x, target, results, options, {}, context);
        ops::loss_backward(x, target, saved, gradients, grad, options, context);
      } else {
        results.grad = &grad.view();
        ops::loss_forward(x, target, results, options, gradients, context);
      }
      results_.push_back({loss.values(), entropy.values(), bytes.values(), grad.values()});
    }
  }

  void check() const {
    for (int64_t row = 0; row < at_.rows; ++row) {
      if (case_.op == Op::kDenseLoss || in_.second[row] >= 0) {
        check_row(row);
        continue;
      }
      for (const Results& got : results_) {
        expect("an ignored loss", row, got.loss[row], 0, 0);
        expect("an ignored gradient", row, got.grad[at_(row, at_.classes - 1)], 0, 0);
      }
    }
  }

 private:
  static double entropy_grad(int64_t row) { return static_cast<double>(row % 3) * 0.5; }

  /// Entry i of the first dim of a dense array.
  static MutableView slice_of(const MutableView& view, int64_t i) {
    const int64_t offset = i * view.strides()[0] * static_cast<int64_t>(size_of(view.dtype()));
    return {static_cast<std::byte*>(view.data()) + offset,
            view.dtype(),
            Dims(std::span(view.shape().begin() + 1, view.rank() - 1)),
            {},
            view.device()};
  }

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
    const double scale = 1 / extras_.temperature;
    const double cap = extras_.softcap;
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
    const int64_t argmax = std::max_element(z.begin(), z.end()) - z.begin();
    Exact sum = 0;
    for (const Exact logit : z) sum += std::exp(static_cast<double>(logit - z[argmax]));
    const Exact log_sum = z[argmax] + std::log(sum);
    const auto p = [&](int64_t k) { return std::exp(static_cast<double>(z[k] - log_sum)); };
    const Exact z_weight = extras_.z_loss * (is_dense ? 1 : weight(label));
    Exact loss = z_weight * log_sum * log_sum;
    Exact entropy = 0;
    for (int64_t k = 0; k < at_.classes; ++k) {
      loss += mass[k] * (log_sum - z[k]);
      if (extras_.entropy) entropy += p(k) * (log_sum - z[k]);
    }
    for (const Results& got : results_) {
      expect("the loss", row, got.loss[row], loss, all_mass + z_weight);
      if (!extras_.entropy) continue;
      expect("the entropy", row, got.entropy[row], entropy, 1);
      expect("correct", row, got.correct[row], argmax == label ? 1 : 0, 0);
    }

    const double for_entropy = extras_.entropy ? entropy_grad(row) : 0;
    const Exact pull = all_mass + 2 * z_weight * log_sum;
    for (int64_t k = 0; k < at_.classes; ++k) {
      const Exact t = cap != 0 ? z[k] / (scale * cap) : 0;
      const Exact exact = scale * (1 - t * t) *
                          (in_.grad_output[row] * (pull * p(k) - mass[k]) +
                           for_entropy * p(k) * (log_sum - z[k] - entropy));
      const Exact size =
          std::abs(in_.grad_output[row]) * ((all_mass + 4 * z_weight) * p(k) + mass[k]) +
          16 * for_entropy * p(k);
      const double rounding =
          is_half(case_.dtype) ? ulp(case_.dtype, static_cast<double>(exact)) : 0;
      for (const Results& got : results_) {
        expect("a gradient", row, got.grad[at_(row, k)], exact, size, rounding);
      }
    }
  }

  const Case& case_;
  Extras extras_;
  Indexer at_;
  Inputs in_;
  std::vector<Results> results_;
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

void holds_with_biases_and_factors(const Case& base) {
  auto turn = static_cast<unsigned>(base.dtype);
  std::vector<Dims> shapes = shapes_for(base.dtype);
  shapes.push_back({1, 131, 150});
  for (const Dims& shape : shapes) {
    Case c = base;
    c.shape = shape;
    for (int bias_kind = 0; bias_kind < 3; ++bias_kind) {
      c.seed = ++turn;
      c.input = {turn % 5 == 0 ? Layout::kPaddedRows : Layout::kDense};
      check_bias(c, std::array{1.0, 0.3, -2.5, 0.0}.at(turn % 4), bias_kind);
    }
    c.logits = turn % 2 == 0 ? Logits::kNormal : Logits::kTwoValued;
    check_factors(c);
  }
}

void holds_with_every_option(const Case& c) {
  if (c.op == Op::kSoftmax) {
    check_masks(c, 0.3, std::nullopt, false);
    check_masks(c, 1, c.seed % 2 == 0 ? DType::kBool : c.dtype, c.shape.size() == 2);
  } else if (c.op == Op::kLogSumExp) {
    check_bias(c, 0.3, static_cast<int>(c.seed % 3));
    check_factors(c);
  } else if (is_loss(c.op)) {
    Case own = c;
    own.loss = {.class_weights = c.seed % 3 == 0, .ignores = true, .grad_output = true};
    const bool has_labels = c.op == Op::kIndexLoss;
    ExtrasCheck(own, {.temperature = 1 / 0.6, .entropy = has_labels}).check();
    ExtrasCheck(own, {.softcap = 7, .z_loss = c.seed % 2 * 0.05}).check();
    if (has_labels) ExtrasCheck(own, {.entropy = true}).check();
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
      ExtrasCheck(c, {.temperature = turn % 4 < 2 ? 1 : 1 / 0.6,
                      .softcap = turn % 2 == 0 ? 0 : 7.0,
                      .z_loss = entropy ? 0 : 0.05,
                      .entropy = entropy})
          .check();
    }
    if (base.op == Op::kDenseLoss) continue;
    // With a load step and nothing else, a GPU has other kernels. Many logits exceed this cap.
    Case c = base;
    c.shape = shape;
    c.seed = ++turn;
    c.loss = {.ignores = true, .grad_output = true};
    ExtrasCheck(c, {.temperature = 1 / 0.6, .softcap = turn / 2 % 2 == 0 ? 0 : 4.0}).check();
  }
}

}  // namespace softlane::test
