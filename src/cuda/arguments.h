// What the host hands to the kernels: plain values that fit in a launch's parameters.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/distillation.h"
#include "core/load_step.h"
#include "core/loss_settings.h"
#include "core/loss_sum.h"
#include "core/penalties.h"
#include "core/picks.h"
#include "core/selection.h"
#include "softlane/dtype.h"

namespace softlane::cuda {

inline constexpr int kWarpSize = 32;
/// No kernel is launched with more threads to a block.
inline constexpr int kMostThreads = 256;
/// A *pack* is what one thread moves in one access: 128 bits of a row.
inline constexpr int kPackBytes = 16;
/// The packs of each input that a thread can hold in registers.
inline constexpr int kRegisterPacks = 4;
/// The start of a block's shared memory, through which its warps exchange partial results.
inline constexpr int kExchangeSlotBytes = 96;
inline constexpr int kExchangeBytes = 2 * kMostThreads / kWarpSize * kExchangeSlotBytes;
/// The blocks of a cluster send their statistics to each other's *mailbox*. It follows the planes
/// in shared memory, and holds a barrier and then one slot for each block.
inline constexpr int kMailSlotBytes = 112;
/// A slot with a count for each lane of a warp.
inline constexpr int kWideMailSlotBytes = kWarpSize * sizeof(std::uint64_t);

constexpr int mailbox_bytes(int blocks, int slot_bytes = kMailSlotBytes) {
  return blocks > 1 ? kPackBytes + blocks * slot_bytes : 0;
}

struct alignas(16) Dim {
  std::int64_t size;
  std::int64_t stride;
};

/// Maps a flat index to a byte offset, as core::Axis does.
struct Axis {
  static constexpr int kNearDims = 2;

  /// Of the outermost dim.
  std::int64_t stride;
  /// The dims inside it, innermost first. Those that do not fit here are in device memory.
  int inner_dims;
  Dim near[kNearDims];
  const Dim* far;
};

/// An array with one element per row, or per class. An argument that was left out has no data.
struct Line {
  std::byte* data;
  DType dtype;
  /// Whether its elements are evenly spaced and aligned to their size.
  bool is_regular;
  Axis axis;
};

/// The fastest way to reach the elements of a row.
enum class Access : std::uint8_t {
  /// They are adjacent, aligned to their size, and of the kernel's element type.
  kPacks,
  /// They are evenly spaced and aligned, and of a type that the kernel has a loop for.
  kStrided,
  kAnyhow,
};

struct Matrix {
  std::byte* data;
  DType dtype;
  Access access;
  /// For Access::kPacks: whether a row may start at another place in a pack than the same row of
  /// the matrix that the packs are cut by. If that would be this matrix, they are cut at class 0.
  bool is_skewed;
  Axis rows;
  Axis classes;
};

/// As core::LoadStep.
struct LoadArguments {
  bool changes_values;
  core::Scaler<float> float_scaler;
  core::Scaler<double> double_scaler;
  Matrix addend;
  bool is_causal;
  Axis positions;
};

/// How threads lie over the rows. A *team* of threads takes one *part* of a row, which is all of it
/// unless the row is split, and holds one *slice* of that at a time.
struct Geometry {
  /// The team's threads in each block: a power of two up to a warp, or else the whole block.
  int team;
  /// The blocks that a team spans, each with a slice of its own.
  int cluster;
  int slice_packs;
  /// In each part.
  int slices;
  /// In each row.
  int parts;
  /// The size of the block's shared memory for one input.
  int plane_bytes;
  /// Where a cluster's first mailbox lies in shared memory, and its size.
  int mailbox;
  int mailbox_bytes;
  /// Whether the load step takes a pass of its own, which leaves its results on the chip in the
  /// compute type. Otherwise it is at most a scale, which half types get each time they are read.
  bool is_staged;
  /// Whether the values that an op keeps stay on the chip until its store step.
  bool keeps;
};

/// Split rows take the walk in two launches, with a join of their parts' statistics in between.
enum class Steps : std::uint8_t { kAll, kReduce, kFinish };

/// The ignore_index, if there is one.
struct Ignored {
  bool exists;
  std::int64_t label;
};

/// The first bad label that a device has met, or the first row that it could not sample. It lies in
/// host memory, where the device writes it.
struct LabelFault {
  enum State : std::uint32_t { kNone, kWriting, kWritten };

  std::uint32_t state;
  bool is_unsigned;
  std::int64_t label;
  std::int64_t position;
  std::int64_t classes;
  Ignored ignored;
  /// For a row that could not be sampled, whose number is `position`. Otherwise its fault is kNone.
  core::FoundFault of_row;
  core::SelectionKind selection;
};

/// What losses are divided by. If it is 0, no row counts.
struct Norm {
  core::DoubleWord<double> divisor;
  core::DoubleWord<double> inverse;
};

/// A value that the host knows, unless an earlier kernel leaves it at `on_device`.
template <class T>
struct Deferred {
  T on_host;
  const T* on_device;
};

/// Where the weight of a row comes from.
struct RowWeights {
  Line labels;
  Ignored ignored;
  Line class_weight;
  Line sample_weight;
};

struct LossArguments {
  /// See core::LossProblem.
  std::int64_t first_class;
  std::int64_t all_classes;
  RowWeights weights;
  core::LossSettings<float> float_settings;
  core::LossSettings<double> double_settings;
  Deferred<core::DoubleWord<double>> total_weight;
  Deferred<Norm> norm;
  /// The class weights in the compute type, with a pack's worth of zeros before and after.
  const std::byte* weight_table;
  /// Without data, it is `scalar_grad_output`.
  Line grad_output;
  double scalar_grad_output;
  Line row_max;
  Line row_rest;
  Line entropy;
  Line is_argmax;
  Line entropy_grad;
  Line summary;
  std::int64_t summary_stride;
  bool is_negated;
  /// For a reduced loss: a DoubleWord of the compute type for each row.
  std::byte* row_losses;
  Axis label_positions;
  LabelFault* fault;
};

/// What every kernel takes that gives each row a team.
struct RowArguments {
  std::int64_t rows;
  std::int64_t classes;
  Geometry geometry;
  /// Part p of row r is task p * rows + r. Tasks beyond the limit of a grid take a further launch.
  std::int64_t first_task;
  Matrix inputs[2];
  bool has_output;
  Matrix output;
};

struct WalkArguments : RowArguments {
  Steps steps;
  /// For split rows, the statistics of each task.
  std::byte* part_statistics;
  LoadArguments load;
  Line row_output;
  Line row_sign;
  LossArguments loss;
};

/// A sum over rows or classes. A launch of one block completes it. A launch of more leaves a sum
/// for each in `partial_sums`, for one with `joins` to complete.
struct SumArguments {
  enum class Of : std::uint8_t { kClassWeights, kRowWeights, kLosses };

  Of terms;
  std::int64_t count;
  bool joins;
  core::LossSum* partial_sums;
  bool is_double;
  std::int64_t classes;
  RowWeights weights;
  /// Each is written by one sum, for the walk: see LossArguments.
  std::byte* weight_table;
  core::DoubleWord<double>* total_weight;
  Norm* new_norm;
  std::byte* row_losses;
  Deferred<Norm> norm;
  double empty_mean;
  Line reduced_loss;
};

/// As core::MergeProblem. Each thread takes whole rows.
struct MergeArguments {
  std::int64_t rows;
  std::int64_t shards;
  Line summary;
  std::int64_t summary_stride;
  std::int64_t shard_stride;
  double z_loss;
  bool is_negated;
  Line loss;
  Line entropy;
  Line is_argmax;
  Line row_max;
  Line row_rest;
};

template <class T>
struct RowOption {
  T number;
  Line line;
};

/// An array whose rows have evenly spaced elements. The line has the first of each.
struct StridedRows {
  Line first;
  std::int64_t stride;
};

/// One of a row's best classes, before they are put in order.
struct Picked {
  std::int64_t token;
  double logit;
  double value;
};

/// The results of a selection that picks tokens.
struct PickArguments {
  std::int64_t rows;
  std::int64_t picks;
  StridedRows values;
  StridedRows tokens;
  /// For the best classes: `picks` of them for each row.
  Picked* picked;
};

/// As core::SelectionProblem. A team is a block or a cluster, and only a filter has an output.
struct SelectionArguments : RowArguments {
  /// The bins of a search, of 64 bits each.
  static constexpr int kBins = 256;

  core::SelectionKind kind;
  /// Where the bins lie in shared memory. A list follows, with 16 bits for each pack of the plane.
  int bins;
  RowOption<double> temperature;
  RowOption<std::int64_t> top_k;
  RowOption<double> top_p;
  RowOption<double> min_p;
  RowOption<std::int64_t> seed;
  RowOption<std::int64_t> offset;
  bool shares_seed;
  std::int64_t min_keep;
  PickArguments results;
  LabelFault* fault;
  const core::FoundFault* earlier_faults;
};

/// As core::PenaltyProblem. Each block takes pieces of rows, and has a count in shared memory for
/// each class of a piece.
struct PenaltyArguments {
  static constexpr int kPieceSize = 4 * kMostThreads;

  core::StridedMatrix logits;
  core::OutputSteps steps;
  StridedRows bias;
  Line history;
  std::int64_t history_length;
  RowOption<double> repetition;
  RowOption<double> frequency;
  RowOption<double> presence;
  Line bitmask;
  std::int64_t bitmask_words;
  /// Null if there is no option or history to find fault with.
  core::FoundFault* faults;
};

/// As core::DistillationProblem. The output is the gradient.
struct DistillationArguments : RowArguments {
  /// Kept values take the place of input 0, and the gradient needs only the student beside them.
  static constexpr int kTeacher = 0;
  static constexpr int kStudent = 1;

  core::DistillationSettings settings;
  core::Scaler<float> float_scalers[2];
  core::Scaler<double> double_scalers[2];
  /// On either side.
  bool is_capped;
  Line sample_weight;
  Line grad_output;
  double scalar_grad_output;
  const std::byte* summaries;
  Line row_loss;
  Line entropy;
  std::byte* summary;
  /// These two are as in LossArguments, with the losses in double.
  Deferred<Norm> norm;
  std::byte* row_losses;
};

/// One side of a copy, as a core::StridedMatrix with its core::RowMap.
struct CopySide {
  StridedRows rows;
  const std::int64_t* tokens;
};

/// As core::CopyProblem. Each warp takes pieces of rows.
struct CopyArguments {
  static constexpr int kElementsPerThread = 8;
  static constexpr int kPieceSize = kElementsPerThread * kWarpSize;

  std::int64_t rows;
  std::int64_t columns;
  CopySide from;
  CopySide to;
  DType precision;
  /// Whether each element of both sides is aligned to its size.
  bool is_aligned;
  const double* factor;
};

struct TokenArguments {
  core::TokenProblem<Line> problem;
  LabelFault* fault;
};

/// The zeros on each side of the table of class weights.
inline constexpr int kWeightPadding = kPackBytes / 2;

/// Puts the dims of an axis in device memory. A copy from the host could not be part of a graph.
struct DimsArguments {
  Dim* to;
  Dim dims[64];
};

}  // namespace softlane::cuda
