#include "cpu/kernels/loss_rows.h"

#include "core/shards.h"
#include "cpu/kernels/quad_sum.h"
#include "cpu/kernels/transfer.h"
#include "cpu/row_values.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

/// One value for each lane of a Quad, with the part that a float has no room for.
template <class Real>
SOFTLANE_INLINE DoubleWord<Quad<Real>> split_lanes(const double* values) {
  constexpr int kSize = Quad<Real>::kSize;
  Real hi[kSize];
  Real lo[kSize];
  for (int i = 0; i < kSize; ++i) {
    hi[i] = static_cast<Real>(values[i]);
    lo[i] = static_cast<Real>(values[i] - hi[i]);
  }
  return {load<Real, Quad<Real>>(hi), load<Real, Quad<Real>>(lo)};
}

/// A caller's NaN may have any payload: see simd::round_to_upper_half.
template <class R>
SOFTLANE_INLINE DoubleWord<R> with_plain_nans(const DoubleWord<R>& x) {
  return select(equal(x.hi, x.hi), x, core::double_word(core::not_a_number<R>()));
}

}  // namespace

template <class Real>
core::LossSettings<Real> LossRows<Real>::settings(const Job& job) {
  const LossJob& loss = *job.loss;
  return core::loss_settings<Real>(job.problem, loss.problem, loss.total_weight,
                                   loss.padded_class_weight != nullptr);
}

// What does not change from tile to tile is set here, once.
template <class Real>
LossRows<Real>::LossRows(const Job& job)
    : problem_(job.problem),
      loss_(*job.loss),
      upstream_(core::splat<R>(core::split<Real>(
          core::double_word(loss_.problem.is_negated ? -1.0 : 1.0) / loss_.divisor))),
      inputs_{upstream_,
              core::double_word(R(1)),
              R(0),
              R(0),
              R(0),
              core::double_word(R(1)),
              {R(0), core::double_word(R(0))},
              R(0),
              R(0)} {
  const core::Line& grad_output = loss_.problem.grad_output;
  if (grad_output.data == nullptr) return;
  has_row_gradients_ = !grad_output.axis.is_uniform() || grad_output.axis.stride() != 0;
  if (has_row_gradients_) return;
  const auto gradient = core::split<Real>(core::double_word(value_or(grad_output, 0, 1)));
  inputs_.upstream = upstream_ = with_plain_nans(upstream_ * core::splat<R>(gradient));
}

template <class Real>
const core::LossInputs<Quad<Real>>& LossRows<Real>::read(Tile& tile) {
  const core::LossProblem& loss = loss_.problem;
  if (loss_.divisor.hi == 0) tile.live = 0;
  if (loss.sample_weight.data != nullptr || has_row_gradients_) read_weights(tile);
  if (loss.labels.data != nullptr) read_label_values(tile);
  counted_ = tile;
  if (!core::is_loss_backward(problem_.op)) {
    if (loss.log_probs) tile.live = tile.all();
  } else if (loss.row_max.data != nullptr) {
    read_statistics(tile);
    if (loss.has_entropy) {
      read_rows(loss.entropy, tile, inputs_.entropy);
      read_rows(loss.entropy_grad, tile, inputs_.entropy_grad);
    }
  }
  return inputs_;
}

template <class Real>
void LossRows<Real>::read_weights(Tile& tile) {
  const core::LossProblem& loss = loss_.problem;
  double values[R::kSize] = {};
  DoubleWord<R> upstream = upstream_;
  if (has_row_gradients_) {
    read_doubles(loss.grad_output, tile.first, tile.rows, values);
    upstream = upstream * split_lanes<Real>(values);
  }
  if (loss.sample_weight.data != nullptr) {
    read_doubles(loss.sample_weight, tile.first, tile.rows, values);
    inputs_.sample_weight = split_lanes<Real>(values);
    for (int i = 0; i < tile.rows; ++i) {
      if (values[i] == 0) tile.live &= ~(std::uint64_t{1} << i);
    }
    upstream = upstream * inputs_.sample_weight;
  }
  inputs_.upstream = with_plain_nans(upstream);
}

template <class Real>
void LossRows<Real>::look_up_labels(Tile& tile) {
  const core::Matrix& logits = problem_.inputs[0];
  const core::LossProblem& loss = loss_.problem;
  const std::int64_t ignore_index = loss_.ignore_index;
  const std::int64_t first_class = loss.first_class;
  const auto classes = static_cast<std::uint64_t>(problem_.classes);
  const auto all_classes = static_cast<std::uint64_t>(loss.all_classes);
  std::uint64_t live = tile.live;
  // Labels below this need no further look.
  const std::uint64_t plain_end = first_class == 0 && live == tile.all() ? classes : 0;
  core::with_floating(logits.dtype, [&]<class T>(std::type_identity<T>) {
    const std::ptrdiff_t row_stride = logits.rows.stride();
    const std::ptrdiff_t class_stride = logits.classes.stride();
    logits.rows.for_each_run(tile.first, tile.rows, [&](int first, int rows, std::int64_t offset) {
      const std::byte* const data = logits.data + offset;
      const auto take = [&](int i, std::int64_t label) SOFTLANE_INLINE_LAMBDA {
        const std::byte* logit = data + (i - first) * row_stride + label * class_stride;
        inputs_.label_logit.set_lane(i, core::convert<Real>(core::load_unaligned<T>(logit)));
        inputs_.label_index.set_lane(i, static_cast<Real>(label & (kBlockClasses - 1)));
      };
      for (int i = first; i < first + rows; ++i) {
        const std::int64_t given = labels_[i];
        if (static_cast<std::uint64_t>(given) < plain_end && given != ignore_index) [[likely]] {
          take(i, given);
          continue;
        }
        // The range was checked before, but another thread of the caller's may have written since.
        if (labels_[i] == ignore_index || static_cast<std::uint64_t>(labels_[i]) >= all_classes ||
            !tile.is_live(i)) {
          live &= ~(std::uint64_t{1} << i);
          labels_[i] = 0;
          continue;
        }
        const std::int64_t label = labels_[i] -= first_class;
        if (static_cast<std::uint64_t>(label) >= classes) [[unlikely]] {
          inputs_.label_index.set_lane(i, -1);
          continue;
        }
        take(i, label);
      }
    });
  });
  tile.live = live;
  for (int i = 0; problem_.classes > kBlockClasses && i < tile.rows; ++i) {
    const std::int64_t block = labels_[i] / kBlockClasses;
    inputs_.label_block.set_lane(i, static_cast<Real>(block));
  }
  if (loss.class_weight.data != nullptr) {
    std::int64_t among_all[R::kSize];
    for (int i = 0; first_class != 0 && i < tile.rows; ++i) among_all[i] = first_class + labels_[i];
    double weights[R::kSize] = {};
    read_label_weights(loss.class_weight, loss_.class_weight,
                       first_class != 0 ? among_all : labels_, tile.rows, weights);
    inputs_.label_weight = split_lanes<Real>(weights);
  }
}

/// For a whole tile of interleaved rows with few classes, as in a segmentation map.
template <class Real>
void LossRows<Real>::compare_labels(Tile& tile) {
  const core::Matrix& logits = problem_.inputs[0];
  const std::int64_t ignore_index = loss_.ignore_index;
  const auto narrowed = [&](int i) SOFTLANE_INLINE_LAMBDA {
    Real numbers[kLanes<Real>];
    for (int k = 0; k < kLanes<Real>; ++k) {
      numbers[k] = static_cast<Real>(static_cast<std::int32_t>(labels_[i * kLanes<Real> + k]));
    }
    return core::load_unaligned<Register<Real>>(numbers);
  };
  const R labels = inputs_.label_index = R::generate(narrowed);
  std::uint64_t ignored = 0;
  for (int i = 0; loss_.may_skip_rows && i < R::kSize; ++i) {
    ignored |= std::uint64_t{labels_[i] == ignore_index} << i;
  }
  tile.live &= ~ignored;
  for (int c = 0; c < problem_.classes; ++c) {
    const auto is_label = equal(labels, R(static_cast<Real>(c)));
    R of_class;
    read_line(logits.data + logits.classes.offset(c), logits.dtype, logits.rows, tile.first,
              R::kSize, reinterpret_cast<Real*>(&of_class));
    inputs_.label_logit = select(is_label, of_class, inputs_.label_logit);
    if (loss_.class_weight == nullptr) continue;
    const auto weight = core::split<Real>(core::double_word(loss_.class_weight[c]));
    inputs_.label_weight = select(is_label, core::splat<R>(weight), inputs_.label_weight);
  }
}

template <class Real>
void LossRows<Real>::read_label_values(Tile& tile) {
  const core::LossProblem& loss = loss_.problem;
  const core::Matrix& logits = problem_.inputs[0];
  read_labels(loss.labels, tile.first, tile.rows, labels_);
  const bool compares = loss.all_classes <= tuning::kComparedClasses && tile.rows == R::kSize &&
                        loss.all_classes == problem_.classes &&
                        logits.rows.stride() == static_cast<std::int64_t>(size_of(logits.dtype));
  compares ? compare_labels(tile) : look_up_labels(tile);
  if (problem_.finds_argmax) tile.labels = labels_;
  if (!problem_.load.scaling.is_identity()) {
    inputs_.label_logit = core::Scaler<Real>(problem_.load.scaling)(inputs_.label_logit);
  }
  if (loss.summary.data != nullptr) {
    // A label counts for the shard that holds it.
    const DoubleWord<R> own =
        loss.class_weight.data != nullptr ? inputs_.label_weight : core::double_word(R(1));
    inputs_.label_weight = select(less(inputs_.label_index, R(0)), core::double_word(R(0)), own);
  }
}

template <class Real>
std::byte* LossRows<Real>::statistics_in_pairs(const Tile& tile) const {
  const core::Line& max = loss_.problem.row_max;
  const core::Line& rest = loss_.problem.row_rest;
  const bool are_pairs = tile.rows == R::kSize && max.dtype == dtype_of<Real>() &&
                         rest.data == max.data + sizeof(Real) && max.axis.is_uniform() &&
                         max.axis.stride() == 2 * sizeof(Real);
  return are_pairs ? max.data + tile.first * 2 * sizeof(Real) : nullptr;
}

template <class Real>
void LossRows<Real>::read_statistics(const Tile& tile) {
  using V = Vec<Real>;
  core::MaxRest<R>& saved = inputs_.saved;
  const std::byte* from = statistics_in_pairs(tile);
  if (from == nullptr) {
    read_rows(loss_.problem.row_max, tile, saved.max);
    return read_rows(loss_.problem.row_rest, tile, saved.rest.hi);
  }
  constexpr auto kEven = [](int i) { return 2 * i; };
  constexpr auto kOdd = [](int i) { return 2 * i + 1; };
  for (int i = 0; i < R::kRegisters; ++i, from += 2 * sizeof(V)) {
    const V first = load<Real, V>(from);
    const V second = load<Real, V>(from + sizeof(V));
    saved.max.part[i] = shuffle<kEven>(first, second).part[0];
    saved.rest.hi.part[i] = shuffle<kOdd>(first, second).part[0];
  }
}

template <class Real>
void LossRows<Real>::write_statistics(const core::MaxRest<R>& statistics) const {
  using V = Vec<Real>;
  const R rests = core::rounded(statistics.rest);
  std::byte* to = statistics_in_pairs(counted_);
  if (to == nullptr || counted_.live != counted_.all()) {
    write_counted(loss_.problem.row_max, statistics.max);
    return write_counted(loss_.problem.row_rest, rests);
  }
  constexpr auto kFirst = [](int i) { return i / 2 + i % 2 * V::kSize; };
  constexpr auto kSecond = [](int i) { return (V::kSize + i) / 2 + i % 2 * V::kSize; };
  for (int i = 0; i < R::kRegisters; ++i, to += 2 * sizeof(V)) {
    const V max(statistics.max.part[i]);
    const V rest(rests.part[i]);
    store<Real>(to, shuffle<kFirst>(max, rest));
    store<Real>(to + sizeof(V), shuffle<kSecond>(max, rest));
  }
}

template <class Real>
void LossRows<Real>::write_counted(const core::Line& line, R values, std::int64_t skip) const {
  if (counted_.live != counted_.all()) values = select(counted_.live_lanes<R>(), values, R(0));
  write_line(line.data + skip, line.dtype, line.axis, counted_.first, counted_.rows,
             reinterpret_cast<Real*>(&values));
}

template <class Real>
void LossRows<Real>::write_entropy(const R& entropy, const R& is_argmax) const {
  const core::LossProblem& problem = loss_.problem;
  if (problem.entropy.data != nullptr) write_counted(problem.entropy, entropy);
  for (int i = 0; i < counted_.rows; ++i) {
    write_if_wanted(problem.is_argmax, counted_.first + i,
                    counted_.is_live(i) ? is_argmax.lane(i) : 0);
  }
}

template <class Real>
void LossRows<Real>::write_summary(const core::MaxRest<R>& statistics, const DoubleWord<R>& loss,
                                   const R& entropy, const R& is_argmax, const R& mass) const {
  using enum core::ShardSummary;
  const auto put = [&](core::ShardSummary which, const R& values) {
    write_counted(loss_.problem.summary, values,
                  static_cast<int>(which) * loss_.problem.summary_stride);
  };
  put(kState, R(1) + zero_where(less(inputs_.label_index, R(0)), is_argmax));
  put(kMax, statistics.max);
  put(kRest, core::rounded(statistics.rest));
  put(kLoss, core::rounded(loss));
  put(kEntropy, entropy);
  put(kMass, mass);
  put(kWeight, (inputs_.label_weight * inputs_.sample_weight).hi);
}

template <class Real>
void LossRows<Real>::write(DoubleWord<R> loss, const core::MaxRest<R>& statistics,
                           int share) const {
  const core::LossProblem& problem = loss_.problem;
  const Tile& tile = counted_;
  if (tile.rows < R::kSize || tile.live != tile.all()) {
    loss = select(tile.live_lanes<R>(), loss, core::double_word(R(0)));
  }
  if (problem.row_max.data != nullptr) write_statistics(statistics);
  if (problem_.row_output.data != nullptr) {
    const R result = core::rounded(loss);
    return write_rows(problem_.row_output, tile, problem.is_negated ? R(0) - result : result);
  }

  core::LossSum& sum = loss_.share_sums[share];
  if constexpr (std::is_same_v<Real, float>) {
    if (all_of(core::is_finite(loss.hi))) {
      // A plain double has bits to spare for a tile's worth of floats.
      Vec<double> lanes(0);
      for (int i = 0; i * kLanes<Real> < tile.rows; ++i) {
        lanes = lanes + (added_halves(Vec<Real>(loss.hi.part[i])) +
                         added_halves(Vec<Real>(loss.lo.part[i])));
      }
      return sum.add(core::double_word(sum_of_lanes(lanes)));
    }
  }
  for (int i = 0; i < tile.rows; ++i) sum.add_loss({loss.hi.lane(i), loss.lo.lane(i)});
}

template class LossRows<float>;
template class LossRows<double>;

}  // namespace softlane::cpu::SOFTLANE_ISA
