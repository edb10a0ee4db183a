#include "ops/trials.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <vector>

#include "core/convert.h"
#include "core/dispatch.h"
#include "core/message.h"
#include "core/selection.h"
#include "cuda/devices.h"
#include "cuda/memory.h"
#include "softlane/distillation.h"
#include "softlane/head.h"

namespace softlane::ops {
namespace {

using std::int64_t;

/// A process that uses only its GPU should not get a team of threads.
class CallingThread final : public ThreadPool {
 public:
  int size() const override { return 1; }
  void run(int count, Task task, void* state) override {
    for (int i = 0; i < count; ++i) task(state, i);
  }
};

/// The arrays of one trial on one device. Their values depend only on the order of the requests.
class Bench {
 public:
  Bench(Device device, cuda::Stream stream)
      : device_(device), stream_(stream), context_{&threads_, &workspace_, stream.handle} {}

  const Context& context() const { return context_; }

  /// From -8 to 8.
  const MutableView& logits(DType dtype, const Dims& shape) {
    return add(dtype, shape, {}, [](double uniform) { return 16 * uniform - 8; });
  }

  const MutableView& labels(const Dims& shape, int64_t classes) {
    return add(DType::kInt64, shape, {},
               [=](double uniform) { return std::floor(uniform * static_cast<double>(classes)); });
  }

  /// It starts out as -1, which no right result is made of.
  const MutableView& result(std::string_view name, DType dtype, const Dims& shape) {
    return add(dtype, shape, name, [](double /*uniform*/) { return -1.0; });
  }

  /// Describes the first result that is not within a few roundings of the reference's.
  std::string difference_from(const Bench& reference) {
    for (std::size_t a = 0; a < arrays_.size(); ++a) {
      Array& own = arrays_[a];
      if (own.name.empty()) continue;
      cuda::copy_to_host(own.host.data(), own.view.data(), stream_, own.host.size());
      const std::vector<double> found = own.values();
      const std::vector<double> wanted = reference.arrays_[a].values();
      const DType dtype = own.view.dtype();
      const double tolerance = !is_floating(dtype) ? 0 : size_of(dtype) == 2 ? 0x1p-6 : 0x1p-13;
      // A gradient's terms may cancel.
      double floor = 0;
      for (const double x : wanted)
        floor = std::isinf(x) ? floor : std::max(floor, std::abs(x) / 64);
      for (std::size_t i = 0; i < found.size(); ++i) {
        const double allowed =
            std::isinf(wanted[i]) ? 0 : tolerance * (std::abs(wanted[i]) + floor);
        if (found[i] == wanted[i] || std::abs(found[i] - wanted[i]) <= allowed) continue;
        return core::joined(own.name, " has ", found[i], " at ", static_cast<int64_t>(i),
                            ", where the CPU gives ", wanted[i]);
      }
    }
    return {};
  }

 private:
  struct Array {
    /// Empty for an input.
    std::string_view name;
    std::vector<std::byte> host;
    cuda::Buffer on_gpu;
    MutableView view;

    std::vector<double> values() const {
      std::vector<double> all(view.numel());
      with_element(view.dtype(), [&]<class T>(std::type_identity<T>) {
        for (std::size_t i = 0; i < all.size(); ++i) {
          all[i] = core::convert<double>(core::load_unaligned<T>(&host[i * sizeof(T)]));
        }
      });
      return all;
    }
  };

  template <class F>
  static void with_element(DType dtype, F f) {
    dtype == DType::kInt64 ? f(std::type_identity<int64_t>()) : core::with_floating(dtype, f);
  }

  template <class F>
  const MutableView& add(DType dtype, const Dims& shape, std::string_view name, F value_for) {
    const int64_t count = View(this, dtype, shape).numel();
    std::vector<std::byte> host(count * size_of(dtype));
    with_element(dtype, [&]<class T>(std::type_identity<T>) {
      for (int64_t i = 0; i < count; ++i) {
        const double uniform = name.empty() ? core::uniform_for(arrays_.size(), 0, i) : 0;
        core::store_unaligned(&host[i * sizeof(T)], core::convert<T>(value_for(uniform)));
      }
    });
    cuda::Buffer on_gpu;
    if (device_.type == DeviceType::kCuda) {
      on_gpu = cuda::Buffer(host.size(), stream_);
      cuda::copy_to_device(on_gpu.data(), stream_, host.data(), host.size());
    }
    const MutableView view(on_gpu.data() != nullptr ? on_gpu.data() : host.data(), dtype, shape, {},
                           device_);
    return arrays_.emplace_back(Array{name, std::move(host), std::move(on_gpu), view}).view;
  }

  Device device_;
  cuda::Stream stream_;
  CallingThread threads_;
  Workspace workspace_;
  Context context_;
  std::deque<Array> arrays_;
};

// In these, the classes are dim 1.

Dims without_classes(const Dims& shape) {
  return shape.size() == 2 ? Dims(shape[0]) : Dims{shape[0], shape[2]};
}

void try_softmax(Bench& on, DType dtype, const Dims& shape) {
  const MutableView& x = on.logits(dtype, shape);
  softmax(x, on.result("softmax", dtype, shape), 1, on.context());
  logsumexp(x, on.result("logsumexp", dtype, without_classes(shape)), 1, on.context());
  const MutableView& upstream = on.logits(dtype, shape);
  softmax_backward(upstream, x, on.result("softmax_backward", dtype, shape), 1, on.context());
}

void try_loss(Bench& on, DType dtype, const Dims& shape) {
  const MutableView& x = on.logits(dtype, shape);
  Dims batch = without_classes(shape);
  const MutableView& labels = on.labels(batch, shape[1]);
  cross_entropy_with_grad(x, labels, {}, on.result("the smoothed loss", DType::kFloat32, {}),
                          on.result("its gradient", dtype, shape), {.label_smoothing = 0.125},
                          on.context());
  batch.push_back(2);
  const MutableView& saved = on.logits(DType::kFloat32, batch);
  cross_entropy_forward(x, labels, on.result("the loss", DType::kFloat32, {}), saved, {},
                        on.context());
  cross_entropy_backward(x, labels, saved, {}, on.result("its gradient", dtype, shape), {},
                         on.context());
}

/// From logits, as the products are cuBLAS's, which would take long to load.
void try_head(Bench& on, DType dtype, const Dims& shape) {
  const Linear given{on.logits(dtype, shape)};
  const HeadOptions padded{.num_classes = shape[1] - 1};
  linear_cross_entropy(given, on.labels(shape[0], shape[1] - 1),
                       on.result("the loss", DType::kFloat32, {}), {},
                       {{&on.result("its gradient", dtype, shape)}}, padded, on.context());
  linear_gather_logprobs(given, on.labels({shape[0], 3}, shape[1]),
                         on.result("gather_logprobs", DType::kFloat32, {shape[0], 3}),
                         {.ignore_index = -1}, {}, {}, on.context());
}

void try_sampling(Bench& on, DType dtype, const Dims& shape) {
  const MutableView& x = on.logits(dtype, shape);
  const MutableView& token = on.result("a token", DType::kInt64, shape[0]);
  sample(x, token, on.result("its logprob", DType::kFloat32, shape[0]),
         {.temperature = 0.75, .top_p = 0.5}, {}, on.context());
  const MutableView& history = on.labels({shape[0], 5}, shape[1]);
  filter_logits(x, on.result("filter_logits", dtype, shape),
                {.top_k = int64_t{20}, .history = history, .presence_penalty = -16.0}, 1,
                on.context());
  const MutableView& values = on.result("top_logprobs", DType::kFloat32, {shape[0], 5});
  top_logprobs(x, values, on.result("their tokens", DType::kInt64, {shape[0], 5}), 1.0,
               on.context());
}

void try_distillation(Bench& on, DType dtype, const Dims& shape) {
  const MutableView& student = on.logits(dtype, shape);
  const MutableView& teacher = on.logits(dtype, shape);
  for (const double beta : {0.0, 0.5}) {
    distillation_loss(
        student, teacher,
        {&on.result("the loss", DType::kFloat32, {}), &on.result("its gradient", dtype, shape)},
        {.beta = beta}, nullptr, on.context());
  }
}

struct TrialShape {
  int64_t rows;
  /// An odd number of classes is added.
  int64_t row_bytes;
  /// Whether it is planned for one small multiprocessor, without clusters.
  bool is_cramped = false;
  int64_t interleaved = 0;
};

/// One for each cuda::Tier, in their order.
constexpr TrialShape kShapes[] = {
    {5, 160},         {2, 4 << 10}, {1, 32 << 10}, {2, 66 << 10, true}, {1, 66 << 10, true},
    {2, 48, false, 9}};

}  // namespace

std::string run_trials(Family family, cuda::Stream stream, cuda::Limits& limits) {
  const auto trial = std::array{try_softmax, try_loss, try_head, try_sampling, try_distillation}.at(
      static_cast<std::size_t>(family));
  const bool walks = family == Family::kSoftmax || family == Family::kLoss;
  for (const TrialShape& given : kShapes) {
    // The others neither split nor interleave their rows, and the head's own kernels have no tiers.
    if (!walks && (given.interleaved > 0 || (given.is_cramped && given.rows > 1))) continue;
    if (family == Family::kHead && given.rows == 1) continue;
    limits = cuda::runtime().limits(stream.device);
    if (given.is_cramped) limits = {1, 48 << 10, 1, limits.grid_blocks};
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      Dims shape = {given.rows, given.row_bytes / static_cast<int64_t>(size_of(dtype)) + 3};
      if (given.interleaved > 0) shape.push_back(given.interleaved);
      Bench cpu({}, {});
      Bench gpu({DeviceType::kCuda, stream.device}, stream);
      trial(cpu, dtype, shape);
      trial(gpu, dtype, shape);
      const std::string difference = gpu.difference_from(cpu);
      if (!difference.empty()) return core::joined("for ", dtype, " ", shape, ", ", difference);
    }
  }
  return {};
}

}  // namespace softlane::ops
