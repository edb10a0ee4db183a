#include "ops/head/shards.h"

#include <algorithm>
#include <bit>

#include "ops/checks.h"
#include "ops/head/layer.h"

namespace softlane::ops::head {
namespace {

static_assert(sizeof(Offer) == kShardAgreementValues * sizeof(std::int64_t));

std::vector<Offer> exchange(Shards& shards, const Offer& own, Matrices& matrices) {
  std::vector<Offer> all(shards.size());
  auto* const sent = matrices.allocate<std::int64_t>(kShardAgreementValues);
  auto* const received = matrices.allocate<std::int64_t>(shards.size() * kShardAgreementValues);
  matrices.to_device(sent, &own, sizeof(Offer));
  shards.all_gather(
      View(sent, kShardAgreementValues, {}, matrices.device()),
      MutableView(received, {shards.size(), kShardAgreementValues}, {}, matrices.device()));
  matrices.to_host(all.data(), received, all.size() * sizeof(Offer));
  return all;
}

}  // namespace

std::uint64_t options_checksum(const Call& call) {
  // FNV-1a, on whole numbers.
  std::uint64_t checksum = 0xcbf29ce484222325U;
  const auto add = [&](auto... values) {
    ((checksum = (std::rotl(checksum, 23) ^ static_cast<std::uint64_t>(values)) * 0x100000001b3U),
     ...);
  };
  for (const double option : call.options) add(std::bit_cast<std::uint64_t>(option + 0.0));
  const TokenScores& results = call.results;
  add(std::bit_cast<std::uint64_t>(call.scale), call.ignore_index, call.reduction,
      call.head.num_classes.value_or(0), precision_of(call.linear),
      call.teacher != nullptr ? precision_of(*call.teacher) : DType::kBool, call.has_picks,
      call.class_weight != nullptr ? call.class_weight->numel() : -1, results.entropy != nullptr,
      results.correct != nullptr, results.mean_logit != nullptr,
      call.gradients.entropy_grad != nullptr);
  if (call.linear.weight) {
    // The caller sums these two over the processes.
    const LinearGrads& grads = call.gradients.grads;
    for (const View* grad : {grads.input, grads.low_rank_input})
      add(grad != nullptr ? grad->numel() : -1);
  }
  return checksum;
}

Vocabulary agree(const Call& call, const Offer& own, Matrices& matrices) {
  Shards* const shards = call.head.shards;
  const std::vector<Offer> all =
      shards != nullptr ? exchange(*shards, own, matrices) : std::vector{own};
  const std::size_t own_rank = shards != nullptr ? shards->rank() : 0;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].chunk_size == 0) {
      core::fail<Error>(call.op, "rank ", rank, " of the group has refused its arguments");
    }
  }
  std::int64_t first = 0;
  std::int64_t columns = 0;
  std::int64_t chunk_size = own.chunk_size;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const Offer& other = all[rank];
    if (other.tokens_checksum != all[0].tokens_checksum ||
        other.options_checksum != all[0].options_checksum) {
      core::fail<ValueError>(
          call.op, "rank ", rank,
          " has another target or other options than rank 0, but all ranks of the group "
          "must be given the same tokens, and need the input's gradient alike");
    }
    if (rank == own_rank) first = columns;
    columns += other.columns;
    chunk_size = std::min(chunk_size, other.chunk_size);
  }
  const std::int64_t classes = call.head.num_classes.value_or(columns);
  if (classes == 0 || classes > columns) {
    core::fail<ValueError>(call.op, "num_classes is ", classes, ", but must be from 1 to the ",
                           columns, " that are there");
  }
  check_shape(call.op, {"weight", call.class_weight}, classes, "one for each class");
  first = std::min(first, classes);
  return {first, std::min(own.columns, classes - first), classes, chunk_size};
}

void refuse(const Call& call, Matrices& matrices) {
  if (call.head.shards != nullptr) exchange(*call.head.shards, {}, matrices);
}

}  // namespace softlane::ops::head
