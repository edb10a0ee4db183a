#include "ops/head/chunks.h"

#include <algorithm>

#include "core/convert.h"
#include "core/dispatch.h"
#include "ops/last_dim.h"

namespace softlane::ops {
namespace head {
namespace {

/// The largest float16 gradient of a logit is put below this. That leaves a factor of 32 for a
/// z-loss or an entropy, and probabilities down to 3e-8 their full precision. A reverse KL's
/// log-ratios need more room.
constexpr double kFloat16Peak = 0x1p11;
constexpr double kFloat16DistillationPeak = 0x1p8;

/// Products work in tiles of this many tokens.
constexpr std::int64_t kTokenMultiple = 8;

/// Each chunk reads and writes all of the weight's gradient, which its products have to outweigh.
std::int64_t budget_of(const HeadOptions& head, Device device) {
  return head.memory_budget.value_or(device.type == DeviceType::kCuda ? 1 << 30 : 128 << 20);
}

/// The bytes of a token's logits.
std::int64_t row_bytes(const Linear* linear, const HeadOptions& head) {
  if (linear == nullptr) return 0;
  return pitch_for(std::min(columns_of(*linear), head.num_classes.value_or(INT64_MAX)),
                   logits_dtype(*linear, head));
}

/// The size of even chunks, in whole tiles where `most` allows that.
std::int64_t even_chunk_size(std::int64_t entries, std::int64_t most) {
  if (entries <= most) return entries;
  const std::int64_t multiple = most >= kTokenMultiple ? kTokenMultiple : 1;
  const std::int64_t chunks = (entries - 1) / (most - most % multiple) + 1;
  return ((entries - 1) / (chunks * multiple) + 1) * multiple;
}

}  // namespace

Chunks::Chunks(const Call& call, const Context& context)
    : call_(call), matrices_(call.op, call.linear.input.device(), call.head, context) {
  Offer offer{};
  try {
    check(call, context);
    if (matrices_.device().type == DeviceType::kCuda) {
      // Before any result is written.
      gpu_stream(matrices_.device(), context,
                 call.teacher != nullptr ? Family::kDistillation : Family::kLoss);
    }
    describe_tokens();
    allocate_inputs();
    offer = {most_chunk_size(), columns_of(call.linear), 0, 0};
    if (call.head.shards != nullptr) {
      offer.tokens_checksum = gather_tokens(0).value().checksum;
      offer.options_checksum = options_checksum(call);
    }
  } catch (...) {
    refuse(call, matrices_);
    throw;
  }
  vocabulary_ = agree(call, offer, matrices_);

  const std::optional<core::TokenTotals> totals = gather_tokens(vocabulary_.classes);
  if (totals && totals->bad_position != core::kNoBadLabel) {
    core::fail<IndexError>(call.op, call.labels_name(),
                           subscript(call.labels->shape(), totals->bad_position), " is ",
                           totals->bad_label, ", but there are ", vocabulary_.classes,
                           " classes (valid: 0..", vocabulary_.classes - 1,
                           call.has_picks ? ", or " : ", or ignore_index=", call.ignore_index, ")");
  }
  const core::TokenSettings& settings = tokens_.settings;
  const std::int64_t entries = totals ? totals->entries : settings.tokens;
  // A GPU gives each token an entry, and those that do not count are read as zeros.
  const bool may_all_be_read = settings.compacts ? entries == settings.tokens : !call.linear.weight;
  plan_.emplace(ChunkPlan{table(), entries, even_chunk_size(entries, vocabulary_.chunk_size),
                          may_all_be_read, vocabulary_.own, settings.gain_goal != 0});
  allocate_results(entries);
  make_layers();
}

std::int64_t Chunks::most_chunk_size() const {
  if (call_.head.kept_logits) return INT64_MAX;
  const View& input = call_.linear.input;
  // A chunk of the hidden states and of their gradient may need room too.
  const std::int64_t states = call_.linear.weight ? 8 * input.shape()[input.rank() - 1] : 0;
  const std::int64_t bytes =
      row_bytes(&call_.linear, call_.head) + row_bytes(call_.teacher, call_.head);
  return std::max(budget_of(call_.head, input.device()) / std::max(bytes, states), std::int64_t{1});
}

void Chunks::describe_tokens() {
  const Linear& linear = call_.linear;
  const bool has_float16_gradient =
      linear.weight && call_.has_gradients() && logits_dtype(linear, call_.head) == DType::kFloat16;
  const double peak = call_.teacher != nullptr ? kFloat16DistillationPeak : kFloat16Peak;
  const View* const labels = call_.labels;
  core::TokenSettings& settings = tokens_.settings;
  settings = {.step = core::TokenSettings::Step::kGather,
              .tokens = rows_of(linear.input).numel(),
              .labels_per_token = call_.has_picks     ? labels->shape()[labels->rank() - 1]
                                  : labels != nullptr ? 1
                                                      : 0,
              .has_picks = call_.has_picks,
              .classes = 0,
              .ignore_index = call_.ignore_index,
              .is_mean = call_.reduction == Reduction::kMean,
              // A GPU's count would reach the host only after a wait.
              .compacts = linear.weight && linear.input.device().type == DeviceType::kCpu,
              .sign = call_.is_negated ? -1.0 : 1.0,
              .scalar_grad_output = 1,
              .gain_goal = has_float16_gradient ? peak / call_.scale : 0,
              .terms = 1};

  core::TokenLines<core::Line>& lines = tokens_.lines;
  const auto flatten = [](const View* view, core::Line& line) {
    if (view != nullptr) core::flatten(*view, line);
  };
  flatten(labels, lines.labels);
  flatten(call_.class_weight, lines.class_weight);
  flatten(call_.sample_weight, lines.sample_weight);
  flatten(call_.gradients.entropy_grad, lines.entropy_grad);
  flatten(call_.results.logprob,
          call_.reduction == Reduction::kNone ? lines.values : lines.reduced_loss);
  flatten(call_.results.entropy, lines.entropy);
  flatten(call_.results.correct, lines.correct);
  flatten(call_.results.mean_logit, lines.mean_logit);
  const View* const upstream = call_.gradients.grad_output;
  if (!call_.has_host_scalar()) return flatten(upstream, lines.grad_output);
  settings.scalar_grad_output =
      core::with_floating(upstream->dtype(), [&]<class T>(std::type_identity<T>) {
        return core::convert<double>(core::load_unaligned<T>(upstream->data()));
      });
}

void Chunks::allocate_inputs() {
  const std::int64_t tokens = tokens_.settings.tokens;
  const auto allocate = [&]<class T>(T*& array, bool is_needed, std::int64_t count) {
    if (is_needed) array = matrices_.allocate<T>(count);
  };
  core::TokenTable& table = tokens_.table;
  const bool has_gradients = call_.has_gradients();
  allocate(table.totals, true, 1);
  allocate(table.tokens, true, tokens);
  allocate(table.labels, call_.labels != nullptr, tokens);
  allocate(table.weights, call_.sample_weight != nullptr, tokens);
  allocate(table.upstream, has_gradients, tokens);
  allocate(table.entropy_upstream, has_gradients && call_.gradients.entropy_grad != nullptr,
           tokens);
  allocate(table.picks, call_.has_picks, tokens * tokens_.settings.labels_per_token);
  allocate(table.pick_upstream, call_.has_picks && has_gradients,
           tokens * tokens_.settings.labels_per_token);
  table.is_double =
      head_result_form(call_.linear, Reduction::kSum, call_.teacher).dtype == DType::kFloat64;
}

void Chunks::allocate_results(std::int64_t entries) {
  const auto allocate = [&](bool is_needed, std::int64_t per_entry) {
    return is_needed ? matrices_.allocate(entries * per_entry *
                                          static_cast<std::int64_t>(size_of(dtype())))
                     : nullptr;
  };
  core::TokenTable& table = tokens_.table;
  const TokenScores& wanted = call_.results;
  const Shards* const shards = call_.head.shards;
  const std::int64_t picks = tokens_.settings.labels_per_token;
  table.values = allocate(true, call_.has_picks ? picks : 1);
  table.entropy = allocate(wanted.entropy != nullptr || table.entropy_upstream != nullptr, 1);
  table.statistics = allocate(call_.labels != nullptr, 2);
  table.uniform_loss = allocate(wanted.mean_logit != nullptr, 1);
  if (wanted.correct != nullptr) table.correct = matrices_.allocate<bool>(entries);
  if (shards != nullptr) all_values_ = allocate(call_.has_picks, picks * shards->size());
}

std::optional<core::TokenTotals> Chunks::gather_tokens(std::int64_t classes) {
  tokens_.settings.classes = classes;
  matrices_.run(tokens_);
  if (matrices_.device().type == DeviceType::kCuda && call_.head.shards == nullptr)
    return std::nullopt;
  core::TokenTotals totals{};
  matrices_.to_host(&totals, table().totals, sizeof(totals));
  return totals;
}

void Chunks::make_layers() {
  const HeadOptions& head = call_.head;
  auto* kept =
      static_cast<std::byte*>(head.kept_logits ? head.kept_logits->memory.data() : nullptr);
  layer_.emplace(call_.linear, call_.gradients.grads, plan_.value(), matrices_,
                 logits_dtype(call_.linear, head), kept);
  if (call_.teacher == nullptr) return;
  if (kept != nullptr) kept += tokens_.settings.tokens * row_bytes(&call_.linear, head);
  teacher_.emplace(*call_.teacher, LinearGrads{}, plan_.value(), matrices_,
                   logits_dtype(*call_.teacher, head), kept);
}

std::optional<MutableView> Chunks::slice(void* array, DType dtype, const Chunk& chunk,
                                         std::int64_t per_entry) const {
  if (array == nullptr) return std::nullopt;
  return MutableView(static_cast<std::byte*>(array) + chunk.first * per_entry * size_of(dtype),
                     dtype, per_entry > 1 ? Dims{chunk.size, per_entry} : Dims(chunk.size), {},
                     matrices_.device());
}

void Chunks::run(const std::function<void(const ChunkLogits&)>& loss) {
  const HeadOptions& head = call_.head;
  const ChunkPlan& plan = plan_.value();
  Layer& layer = layer_.value();
  const bool are_made = head.kept_logits && head.kept_logits->are_made;
  const bool has_gradients = call_.has_gradients();
  if (has_gradients) layer.start();
  for (std::int64_t first = 0; first < plan.entries; first += plan.size) {
    if (first > 0 && head.between_chunks) head.between_chunks();
    const Chunk chunk{first, std::min(plan.size, plan.entries - first)};
    loss({chunk, layer.logits(chunk, are_made),
          teacher_ ? teacher_->logits(chunk, are_made) : StridedMatrix{},
          has_gradients ? layer.gradient_place(chunk) : StridedMatrix{}});
    if (has_gradients) layer.take_gradient(chunk);
  }

  const std::int64_t picks = plan.entries * tokens_.settings.labels_per_token;
  if (all_values_ != nullptr && picks > 0) {
    tokens_.settings.terms = head.shards->size();
    head.shards->all_gather(
        View(table().values, dtype(), picks, {}, matrices_.device()),
        MutableView(all_values_, dtype(), {tokens_.settings.terms, picks}, {}, matrices_.device()));
    tokens_.table.values = all_values_;
  }
  tokens_.settings.step = core::TokenSettings::Step::kScatter;
  matrices_.run(tokens_);
}

}  // namespace head

ResultForm head_result_form(const Linear& linear, Reduction reduction, const Linear* teacher) {
  const Dims& shape = linear.input.shape();
  return {any_double({&linear.input, teacher != nullptr ? &teacher->input : nullptr})
              ? DType::kFloat64
              : DType::kFloat32,
          reduction == Reduction::kNone && !shape.empty() ? without_last(shape) : Dims()};
}

std::int64_t kept_logits_bytes(const Linear& linear, const HeadOptions& head, bool weight_learns,
                               const Linear* teacher) {
  const auto has_matrix = [](const Linear& x) {
    return x.weight && x.weight->rank() == 2 && x.input.rank() > 0;
  };
  if (head.shards != nullptr || !has_matrix(linear) ||
      (teacher != nullptr && !has_matrix(*teacher)))
    return 0;
  std::int64_t limit = head::budget_of(head, linear.input.device());
  const View& weight = linear.weight.value();
  if (!head.memory_budget && weight_learns && size_of(weight.dtype()) == 2)
    limit += 4 * weight.numel();
  const std::int64_t bytes = head::row_bytes(&linear, head) + head::row_bytes(teacher, head);
  const std::int64_t tokens = rows_of(linear.input).numel();
  return tokens <= limit / bytes ? tokens * bytes : 0;
}

}  // namespace softlane::ops
