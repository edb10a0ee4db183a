#include "support/random_cases.h"

#include <cmath>
#include <cstdlib>

#include "support/formats.h"
#include "support/random.h"

namespace softlane::test {
namespace {

unsigned setting(const char* name, unsigned otherwise) {
  const char* const text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr ? static_cast<unsigned>(std::stoul(text)) : otherwise;
}

/// From 1 to `most`, with each order of magnitude as likely as the next.
std::int64_t draw_size(Random& random, double most) {
  return static_cast<std::int64_t>(std::pow(most + 1, random.uniform()));
}

/// Most are small. A few are large enough for several blocks and threads.
Dims draw_shape(Random& random) {
  double room = random.below(200) == 0 ? 150000 : 600;
  const std::int64_t classes = draw_size(random, room);
  room = std::max(room / static_cast<double>(classes), 2.0);
  Dims shape{1, classes};
  for (std::int64_t extra = random.below(8) - 4; extra > 0; --extra) {
    shape.push_back(draw_size(random, std::sqrt(room) * 2));
    room = std::max(room / static_cast<double>(shape[shape.size() - 1]), 1.0);
  }
  shape[0] = 1 + random.below(static_cast<std::int64_t>(room));
  return shape;
}

Placement draw_placement(Random& random) {
  const bool is_dense = random.below(2) == 0;
  return {is_dense ? Layout::kDense : kLayouts.at(random.below(kLayouts.size())),
          static_cast<int>(random.below(3) == 0 ? random.below(64) : 0), random.below(4) == 0};
}

LossSetup draw_loss(Random& random, Op op) {
  const auto maybe = [&] { return random.below(3) == 0; };
  if (random.below(6) == 0) {
    return {.form = Form::kThroughLogProb,
            .reduction = maybe() ? ops::Reduction::kSum : ops::Reduction::kMean,
            .sample_weights = op == Op::kIndexLoss && maybe(),
            .grad_output = true};
  }
  return {static_cast<Form>(random.below(3)),
          static_cast<ops::Reduction>(random.below(3)),
          maybe() ? random.uniform() : 0,
          maybe(),
          maybe(),
          maybe(),
          maybe(),
          maybe() ? DType::kInt32 : DType::kInt64};
}

}  // namespace

int random_case_count(int usual) {
  return static_cast<int>(setting("SOFTLANE_RANDOM_CASES", usual));
}

void holds_for_random_cases(const Case& base) {
  const unsigned count = random_case_count(40);
  const unsigned first = setting("SOFTLANE_RANDOM_SEED", 0) * count;
  for (unsigned seed = first; seed < first + count; ++seed) {
    Random random(std::uint64_t{seed} << 8U | static_cast<unsigned>(base.op) << 4U |
                  static_cast<unsigned>(base.dtype));
    Case c = base;
    c.seed = seed;
    c.shape = draw_shape(random);
    c.logits = static_cast<Logits>(random.below(kLogitKinds));
    c.input = draw_placement(random);
    c.others = draw_placement(random);
    c.workers = 1 + static_cast<int>(random.below(4));
    c.loss = draw_loss(random, c.op);
    const std::int64_t twist = c.loss.form == Form::kThroughLogProb ? 0 : random.below(6);
    c.in_place = twist == 1;
    if (twist == 2) c.result_type = kFloatTypes.at(random.below(kFloatTypes.size()));
    if (twist == 3) c.second_type = kFloatTypes.at(random.below(kFloatTypes.size()));
    expect_contract(c);
  }
}

}  // namespace softlane::test
