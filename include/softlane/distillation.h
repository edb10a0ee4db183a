// The divergence between a student's and a teacher's softmax, and the student's gradient. The
// classes are the last dim, and the "batch shape" is the shape of the logits without it. Devices,
// dtypes and errors are as in ops.h.
#pragma once

#include "softlane/ops.h"

namespace softlane::ops {

/// Each side's logits are scaled, then capped, then divided by the temperature. Set fields by name:
/// later releases may add more.
struct DistillationOptions {
  /// With s the student's distribution and t the teacher's, 0 is KL(t || s) and 1 is KL(s || t).
  /// Between them it is beta KL(t || m) + (1 - beta) KL(s || m), for m = beta t + (1 - beta) s.
  double beta = 0.0;
  /// The loss gets no factor of its square. From 1e-18 to 1e18, as the caps and scales are.
  double temperature = 1.0;
  std::optional<double> softcap = std::nullopt;
  std::optional<double> teacher_softcap = std::nullopt;
  /// One weight per row, in the batch shape. A row of weight 0 is not read.
  std::optional<View> sample_weight = std::nullopt;
  Reduction reduction = Reduction::kMean;
  double scale = 1.0;
  double teacher_scale = 1.0;
};

/// The last dim of a summary, whose layout is private.
inline constexpr std::int64_t kDistillationSummaryValues = 10;

/// Where the results go. Those that are null are not computed.
struct DistillationResults {
  /// It has the batch shape under Reduction::kNone, and is 0-D otherwise.
  const MutableView* loss = nullptr;
  /// The gradient of the student's logits. It may be those logits themselves.
  const MutableView* grad = nullptr;
  /// The entropy of each row of the student.
  const MutableView* entropy = nullptr;
  /// What a later stage needs of each row: a dense float64 array with one more dim than the batch.
  const MutableView* summary = nullptr;
};

/// Lets a call take only a part of the work, and go on from the summaries of earlier calls.
///
/// A backward pass is kFinish on the summary of kWhole. Logits that hold only some of the classes
/// take the other three stages in turn, each with every shard's summary from the stage before.
struct DistillationStage {
  enum class Kind : std::uint8_t { kWhole, kNormalizers, kDivergences, kFinish };

  Kind kind = Kind::kWhole;
  /// For the last two: dense, and stacked along a new first dim.
  const View* summaries = nullptr;
};

/// `grad_output` is 0-D or has the shape of the loss. Null stands for 1.
void distillation_loss(const View& student, const View& teacher, const DistillationResults& results,
                       const DistillationOptions& options = {}, const View* grad_output = nullptr,
                       const Context& context = {}, const DistillationStage& stage = {});

/// What to allocate for the loss. It is float32, or float64 if either side's logits are.
ResultForm distillation_loss_form(const View& student, const View& teacher,
                                  const DistillationOptions& options = {});

/// Checks only the numbers, for a front end that sometimes computes in another way.
void check_distillation_options(const DistillationOptions& options,
                                std::string_view op = "distillation_loss");

}  // namespace softlane::ops
