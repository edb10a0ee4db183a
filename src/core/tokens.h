// What the head does for each token before and after its loop over chunks.
//
// The caller's arrays may have any dtype and strides. They are gathered into a TokenTable, of which
// each chunk takes a plain slice, and the results are scattered from there. The back end supplies
// an `Io`, which has:
//
//   rank(), threads(), reduce(value, join)     the threads that share the tokens
//   load(p), store(p, x)                       for the device's memory
//   read(line, i), read_label(line, i), write(line, i, x)   for the caller's arrays
#pragma once

#include "core/load_step.h"
#include "core/log1p.h"
#include "core/loss_sum.h"

namespace softlane::core {

inline constexpr std::int64_t kNoBadLabel = INT64_MAX;

struct TokenTotals {
  /// The entries of the table that are in use.
  std::int64_t entries;
  /// The position of the first label that is neither a class nor ignored, and that label.
  std::int64_t bad_position;
  std::int64_t bad_label;
  /// Of the labels, and of which tokens count.
  std::uint64_t checksum;
  /// If it is 0, no token counts.
  DoubleWord<double> divisor;
  /// The upstream gradients have been multiplied by a power of two, which this undoes.
  double inverse_gain;
  /// A constant that a copy can spread.
  double one;
};

/// Dense arrays in the device's memory, with an entry for each token. Those that are null are not
/// needed.
struct TokenTable {
  TokenTotals* totals;
  /// Each entry's token, or -1 if that does not count.
  std::int64_t* tokens;
  /// One of the token's labels that is a class, or -1.
  std::int64_t* labels;
  double* weights;
  /// The gradients of the rows' losses and entropies.
  double* upstream;
  double* entropy_upstream;
  /// For gathered log-probabilities: each of a token's classes or -1, and its gradient.
  std::int64_t* picks;
  double* pick_upstream;

  // The results are floats, or doubles if `is_double`.
  bool is_double;
  /// A loss for each entry, or a log-probability for each pick.
  std::byte* values;
  std::byte* entropy;
  /// Each row's maximum and rest.
  std::byte* statistics;
  /// The loss against a uniform target.
  std::byte* uniform_loss;
  bool* correct;
};

/// The caller's arrays, each in row-major order. Those without data are left out.
template <class Line>
struct TokenLines {
  Line labels;
  Line class_weight;
  Line sample_weight;
  Line grad_output;
  Line entropy_grad;
  Line values;
  Line reduced_loss;
  Line entropy;
  Line correct;
  Line mean_logit;

  template <class F>
  auto transformed(F&& f) const {
    return TokenLines<decltype(f(labels))>{
        f(labels), f(class_weight), f(sample_weight), f(grad_output), f(entropy_grad),
        f(values), f(reduced_loss), f(entropy),       f(correct),     f(mean_logit)};
  }
};

struct TokenSettings {
  enum class Step : std::uint8_t { kGather, kScatter };

  Step step;
  std::int64_t tokens;
  /// 1 for a loss, 0 for a distillation, and any number for gathered log-probabilities.
  std::int64_t labels_per_token;
  bool has_picks;
  std::int64_t classes;
  std::int64_t ignore_index;
  bool is_mean;
  /// Whether a token that does not count gets no entry. That takes a single thread.
  bool compacts;
  /// -1 if the values are minus the losses, and otherwise 1.
  double sign;
  /// It stands for a `grad_output` that has no data.
  double scalar_grad_output;
  /// If it is not 0, a gain brings the largest upstream gradient, with its weights, just below it.
  double gain_goal;
  /// The table's values are the sum of so many arrays, one after the other, from as many shards.
  std::int64_t terms;
};

template <class Line>
struct TokenProblem {
  TokenSettings settings;
  TokenLines<Line> lines;
  TokenTable table;
};

template <class Io>
SOFTLANE_INLINE double load_result(Io& io, const TokenTable& table, const std::byte* array,
                                   std::int64_t i) {
  return table.is_double ? io.load(reinterpret_cast<const double*>(array) + i)
                         : io.load(reinterpret_cast<const float*>(array) + i);
}

/// The largest power of two that is at most x, held between 2^-100 and 2^100.
SOFTLANE_INLINE double power_of_two_below(double x) {
  return low_bits_to_exponent(exponent_to_low_bits(x < 0x1p100 ? maximum(0x1p-100, x) : 0x1p100));
}

template <class Line, class Io>
class TokenSteps {
 public:
  SOFTLANE_INLINE TokenSteps(const TokenProblem<Line>& problem, Io& io)
      : settings_(problem.settings), lines_(problem.lines), table_(problem.table), io_(io) {}

  /// Fills the table's totals and inputs.
  SOFTLANE_INLINE void gather() const {
    const Survey all = survey();
    const auto divisor = settings_.is_mean ? mean_divisor(all.weight.total(), 1) : double_word(1.0);
    const double inverse = rounded(double_word(1.0) / divisor);
    const double peak = all.peak * magnitude(inverse) * maximum(all.largest_weight, 0.0);
    const double gain =
        settings_.gain_goal != 0 ? power_of_two_below(settings_.gain_goal / peak) : 1;
    std::int64_t entries = 0;
    for (std::int64_t t = io_.rank(); t < settings_.tokens; t += io_.threads()) {
      Survey unused;
      Token token = read_token(t, unused);
      token.counts = token.counts && divisor.hi != 0;
      if (settings_.compacts && !token.counts) continue;
      write_entry(settings_.compacts ? entries++ : t, t, token, inverse * gain);
    }
    if (io_.rank() != 0) return;
    const bool is_bad = all.bad_position != kNoBadLabel;
    io_.store(table_.totals,
              TokenTotals{settings_.compacts ? entries : settings_.tokens, all.bad_position,
                          is_bad ? io_.read_label(lines_.labels, all.bad_position) : 0,
                          all.checksum, divisor, 1 / gain, 1});
  }

  /// Writes the caller's results. A token that does not count gets zeros.
  SOFTLANE_INLINE void scatter() const {
    const TokenTotals totals = io_.load(table_.totals);
    const double spoiled = totals.bad_position != kNoBadLabel ? not_a_number<double>() : 0;
    const std::int64_t per_token = settings_.has_picks ? settings_.labels_per_token : 1;
    LossSum sum;
    std::int64_t next = 0;
    for (std::int64_t t = io_.rank(); t < settings_.tokens; t += io_.threads()) {
      const std::int64_t entry = settings_.compacts ? next : t;
      const bool counts = entry < totals.entries && io_.load(table_.tokens + entry) == t;
      next += counts ? 1 : 0;
      for (std::int64_t k = 0; k < per_token; ++k) {
        double value = 0;
        for (std::int64_t term = 0; counts && term < settings_.terms; ++term) {
          const std::int64_t row = term * totals.entries + entry;
          value += settings_.sign * result(table_.values, row * per_token + k);
        }
        sum.add(double_word(value));
        io_.write(lines_.values, t * per_token + k, value + spoiled);
      }
      write_scores(t, entry, counts);
    }
    io_.reduce(sum, [](LossSum& x, const LossSum& other) { x.add(other); });
    if (io_.rank() != 0) return;
    const double loss = reduced_loss(sum, totals.divisor, not_a_number<double>());
    io_.write(lines_.reduced_loss, 0, loss + spoiled);
  }

 private:
  struct Survey {
    LossSum weight;
    double peak = 0;
    double largest_weight = 0;
    std::int64_t bad_position = kNoBadLabel;
    std::uint64_t checksum = 0;
  };

  struct Token {
    bool counts;
    std::int64_t label;
    double weight;
  };

  SOFTLANE_INLINE double result(const std::byte* array, std::int64_t i) const {
    return load_result(io_, table_, array, i);
  }

  SOFTLANE_INLINE double read_or(const Line& line, std::int64_t i, double otherwise) const {
    return line.data != nullptr ? io_.read(line, i) : otherwise;
  }

  SOFTLANE_INLINE bool is_class(std::int64_t label) const {
    return label != settings_.ignore_index && label >= 0 && label < settings_.classes;
  }

  /// Adds the token's labels to the checksum and to the search for a bad one.
  SOFTLANE_INLINE Token read_token(std::int64_t t, Survey& survey) const {
    Token token{false, -1, read_or(lines_.sample_weight, t, 1)};
    const auto mix = [&](std::int64_t position, std::uint64_t value) {
      // By SplitMix64's multipliers.
      const std::uint64_t x = (value + static_cast<std::uint64_t>(position) * 0x9e3779b97f4a7c15U);
      survey.checksum += (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
    };
    const std::int64_t first = t * settings_.labels_per_token;
    for (std::int64_t i = first; i < first + settings_.labels_per_token; ++i) {
      const std::int64_t label = io_.read_label(lines_.labels, i);
      mix(i, label);
      if (is_class(label)) {
        token.label = label;
      } else if (label != settings_.ignore_index && i < survey.bad_position) {
        survey.bad_position = i;
      }
    }
    const bool needs_label = settings_.has_picks || settings_.labels_per_token > 0;
    token.counts = token.weight != 0 && (token.label >= 0 || !needs_label);
    mix(-1 - t, token.weight != 0 ? 1 : 0);
    return token;
  }

  SOFTLANE_INLINE Survey survey() const {
    Survey own;
    const bool has_gain = settings_.gain_goal != 0;
    const bool by_class = lines_.class_weight.data != nullptr;
    for (std::int64_t t = io_.rank(); t < settings_.tokens; t += io_.threads()) {
      const Token token = read_token(t, own);
      if (!token.counts) continue;
      own.weight.add(double_word(token.weight) *
                     double_word(read_or(lines_.class_weight, token.label, 1)));
      if (has_gain) own.peak = maximum(upstream_size(t) * magnitude(token.weight), own.peak);
    }
    own.largest_weight = by_class ? 0 : 1;
    for (std::int64_t c = io_.rank(); has_gain && by_class && c < settings_.classes;
         c += io_.threads()) {
      own.largest_weight = maximum(magnitude(io_.read(lines_.class_weight, c)), own.largest_weight);
    }
    io_.reduce(own, [](Survey& x, const Survey& other) {
      x.weight.add(other.weight);
      x.peak = maximum(x.peak, other.peak);
      x.largest_weight = maximum(x.largest_weight, other.largest_weight);
      if (other.bad_position < x.bad_position) x.bad_position = other.bad_position;
      x.checksum += other.checksum;
    });
    return own;
  }

  SOFTLANE_INLINE double upstream(std::int64_t i) const {
    return read_or(lines_.grad_output, i, settings_.scalar_grad_output);
  }

  SOFTLANE_INLINE double upstream_size(std::int64_t t) const {
    if (!settings_.has_picks)
      return magnitude(upstream(t)) + magnitude(read_or(lines_.entropy_grad, t, 0));
    double size = 0;
    for (std::int64_t i = t * settings_.labels_per_token; i < (t + 1) * settings_.labels_per_token;
         ++i) {
      if (is_class(io_.read_label(lines_.labels, i))) size += magnitude(upstream(i));
    }
    return size;
  }

  SOFTLANE_INLINE void write_entry(std::int64_t entry, std::int64_t t, const Token& token,
                                   double factor) const {
    const auto put = [&](auto* array, std::int64_t i, auto value) {
      if (array != nullptr) io_.store(array + i, value);
    };
    constexpr std::int64_t kNone = -1;
    put(table_.tokens, entry, token.counts ? t : kNone);
    put(table_.labels, entry, token.counts ? token.label : kNone);
    put(table_.weights, entry, token.counts ? token.weight : 0.0);
    put(table_.entropy_upstream, entry,
        token.counts ? factor * read_or(lines_.entropy_grad, t, 0) : 0.0);
    if (!settings_.has_picks) {
      return put(table_.upstream, entry,
                 token.counts ? settings_.sign * factor * upstream(t) : 0.0);
    }
    const std::int64_t picks = settings_.labels_per_token;
    double total = 0;
    for (std::int64_t k = 0; k < picks; ++k) {
      const std::int64_t label = io_.read_label(lines_.labels, t * picks + k);
      const double gradient = is_class(label) ? factor * upstream(t * picks + k) : 0;
      put(table_.picks, entry * picks + k, is_class(label) ? label : kNone);
      put(table_.pick_upstream, entry * picks + k, gradient);
      total += gradient;
    }
    put(table_.upstream, entry, -total);
  }

  SOFTLANE_INLINE void write_scores(std::int64_t t, std::int64_t entry, bool counts) const {
    if (lines_.entropy.data != nullptr) {
      io_.write(lines_.entropy, t, counts ? result(table_.entropy, entry) : 0);
    }
    if (lines_.correct.data != nullptr) {
      io_.write(lines_.correct, t, counts && io_.load(table_.correct + entry) ? 1 : 0);
    }
    if (lines_.mean_logit.data == nullptr) return;
    if (!counts) return io_.write(lines_.mean_logit, t, 0);
    // The loss against a uniform target is the logsumexp minus the mean.
    const DoubleWord<double> log_sum =
        log1p_double_word(double_word(result(table_.statistics, 2 * entry + 1)));
    const double below_max = result(table_.uniform_loss, entry) - rounded(log_sum);
    io_.write(lines_.mean_logit, t, result(table_.statistics, 2 * entry) - below_max);
  }

  const TokenSettings& settings_;
  const TokenLines<Line>& lines_;
  const TokenTable& table_;
  Io& io_;
};

}  // namespace softlane::core
