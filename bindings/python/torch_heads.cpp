// The heads on PyTorch's tensors, for softlane/torch/head, which has allocated the results. Its
// named tuples describe the arguments.
#include <nanobind/stl/string_view.h>

#include <map>

#include "arguments.h"
#include "torch_tensors.h"

namespace softlane::python::torch {
namespace {

using nb::handle;

/// For a callback, which must not keep it. The caller holds the GIL.
nb::object lend(const View& view) {
  const MutableView writable(const_cast<void*>(view.data()), view.dtype(), view.shape(),
                             view.strides(), view.device());
  return export_view(writable, nb::none()).attr("__dlpack__")();
}

/// A softlane.torch.head._shards.Shards.
class GroupShards final : public ops::Shards {
 public:
  explicit GroupShards(handle group)
      : group_(group),
        size_(nb::cast<int>(group.attr("size"))),
        rank_(nb::cast<int>(group.attr("rank"))) {}

  int size() const override { return size_; }
  int rank() const override { return rank_; }

  void all_gather(const View& own, const MutableView& all) override {
    const nb::gil_scoped_acquire acquired;
    group_.attr("all_gather")(lend(own), lend(all));
  }

 private:
  handle group_;
  int size_;
  int rank_;
};

/// A softlane.torch.head._products.Products: PyTorch's products, and its allocator.
class TorchProducts final : public ops::Products, public std::pmr::memory_resource {
 public:
  explicit TorchProducts(handle products) : products_(products) {}

  void multiply(const View& a, const View& b, const MutableView& out, bool adds) override {
    const nb::gil_scoped_acquire acquired;
    products_.attr("multiply")(lend(a), lend(b), lend(out), adds);
  }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    const nb::gil_scoped_acquire acquired;
    std::size_t room = bytes + alignment;
    nb::object tensor = products_.attr("allocate")(room);
    void* data = borrow(tensor).data();
    tensors_.emplace(std::align(alignment, bytes, data, room), std::move(tensor));
    return data;
  }

  void do_deallocate(void* data, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    const nb::gil_scoped_acquire acquired;
    tensors_.erase(data);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  handle products_;
  std::map<void*, nb::object> tensors_;
};

std::optional<View> borrow_if_given(std::string_view op, std::string_view name, handle tensor) {
  return tensor.is_none() ? std::nullopt : std::optional<View>(borrow_named(op, name, tensor));
}

ops::Linear read_layer(std::string_view op, const nb::tuple& layer) {
  ops::Linear linear{.input = borrow_named(op, "input", layer[0]),
                     .weight = borrow_if_given(op, "linear_weight", layer[1]),
                     .bias = borrow_if_given(op, "linear_bias", layer[2])};
  if (!layer[3].is_none()) linear.low_rank = {borrow(layer[3]), borrow(layer[4])};
  if (!layer[5].is_none()) linear.dtype = read_dtype(op, layer[5], DType::kFloat32);
  return linear;
}

ops::Linear read_teacher(std::string_view op, const nb::tuple& teacher) {
  ops::Linear linear{.input = borrow_named(op, "teacher_input", teacher[0]),
                     .weight = borrow_named(op, "teacher_weight", teacher[1]),
                     .bias = borrow_if_given(op, "teacher_bias", teacher[2])};
  if (!teacher[3].is_none()) linear.dtype = read_dtype(op, teacher[3], DType::kFloat32);
  return linear;
}

/// What all heads share, from a Layer and a Pass.
class HeadPass {
 public:
  HeadPass(std::string_view op, const nb::tuple& layer, const nb::tuple& pass)
      : linear_(read_layer(op, layer)),
        options_(read_head_options(op, pass[0], pass[1])),
        upstream_(pass[6]),
        entropy_upstream_(pass[7]) {
    if (!pass[2].is_none()) options_.shards = &shards_.emplace(pass[2]);
    if (!pass[3].is_none()) {
      options_.products = &products_.emplace(pass[3]);
      options_.memory = &*products_;
    }
    if (!pass[4].is_none()) options_.kept_logits = {borrow(pass[4]), nb::cast<bool>(pass[5])};
    gradients_ = {.grad_output = *upstream_, .entropy_grad = *entropy_upstream_};
    ops::LinearGrads& grads = gradients_.grads;
    const std::array places = {&grads.input, &grads.weight, &grads.bias, &grads.low_rank_input,
                               &grads.low_rank_weight};
    std::size_t i = 0;
    for (const handle grad : pass[8]) {
      if (!grad.is_none()) *places.at(i) = &grads_.at(i).emplace(borrow(grad));
      ++i;
    }
  }
  HeadPass(const HeadPass&) = delete;
  HeadPass& operator=(const HeadPass&) = delete;

  const ops::Linear& linear() const { return linear_; }
  const ops::HeadOptions& options() const { return options_; }

  /// Calls `op(linear, arguments..., gradients, options, context)`.
  template <class Op, class... Arguments>
  void run(Op op, const Arguments&... arguments) const {
    const bool is_weight_larger = linear_.weight && linear_.weight->numel() > linear_.input.numel();
    run_with_torch(is_weight_larger ? *linear_.weight : linear_.input, [&](const Context& context) {
      op(linear_, arguments..., gradients_, options_, context);
    });
  }

 private:
  ops::Linear linear_;
  ops::HeadOptions options_;
  Optional upstream_;
  Optional entropy_upstream_;
  std::optional<GroupShards> shards_;
  std::optional<TorchProducts> products_;
  std::array<std::optional<MutableView>, 5> grads_;
  ops::HeadGradients gradients_;
};

void head_loss(const nb::tuple& layer, const nb::tuple& pass, handle target, handle weight,
               handle sample_weight, handle config, handle loss) {
  const std::string_view op = layer[1].is_none() ? "cross_entropy" : "linear_cross_entropy";
  const HeadPass head(op, layer, pass);
  ops::LossOptions options = read_loss_options(op, config);
  options.weight = borrow_if_given(op, "weight", weight);
  options.sample_weight = borrow_if_given(op, "sample_weight", sample_weight);
  head.run(ops::linear_cross_entropy, borrow_named(op, "target", target), borrow(loss), options);
}

/// `results` has the first few of the TokenScores.
void head_scores(const nb::tuple& layer, const nb::tuple& pass, handle target, handle config,
                 const nb::list& results) {
  constexpr std::string_view kOp = "token_logprobs";
  const auto result = [&](std::size_t i) {
    return Optional(i < results.size() ? handle(results[i]) : handle(Py_None));
  };
  HeadPass(kOp, layer, pass)
      .run(ops::linear_token_logprobs, borrow_named(kOp, "target", target),
           ops::TokenScores{*result(0), *result(1), *result(2), *result(3)},
           read_score_options(kOp, config));
}

void head_picks(const nb::tuple& layer, const nb::tuple& pass, handle index, handle config,
                handle logprobs) {
  constexpr std::string_view kOp = "gather_logprobs";
  HeadPass(kOp, layer, pass)
      .run(ops::linear_gather_logprobs, borrow_named(kOp, "index", index), borrow(logprobs),
           read_score_options(kOp, config));
}

constexpr std::string_view kDistillationHead = "linear_distillation_loss";

void head_divergence(const nb::tuple& layer, const nb::tuple& pass, const nb::tuple& teacher,
                     handle sample_weight, handle config, handle loss, handle entropy) {
  constexpr std::string_view kOp = kDistillationHead;
  const HeadPass head(kOp, layer, pass);
  ops::DistillationOptions options = read_distillation_options(kOp, config);
  options.sample_weight = borrow_if_given(kOp, "sample_weight", sample_weight);
  head.run(ops::linear_distillation_loss, read_teacher(kOp, teacher),
           ops::DistillationResults{.loss = *Optional(loss), .entropy = *Optional(entropy)},
           options);
}

std::int64_t kept_logits_bytes(std::string_view op, const nb::tuple& layer, const nb::tuple& pass,
                               bool weight_learns, handle teacher) {
  const HeadPass head(op, layer, pass);
  if (teacher.is_none())
    return ops::kept_logits_bytes(head.linear(), head.options(), weight_learns);
  const ops::Linear other = read_teacher(op, nb::cast<nb::tuple>(teacher));
  return ops::kept_logits_bytes(head.linear(), head.options(), weight_learns, &other);
}

void scale_gradient(handle gradient, handle factor, handle out) {
  const MutableView from = borrow(gradient);
  const MutableView by = borrow(factor);
  const MutableView to = borrow(out);
  run_with_torch(to, [&](const Context& context) { ops::scale_gradient(from, by, to, context); });
}

}  // namespace

void define_heads(nb::module_& module) {
  define(module, "torch_head_loss", head_loss);
  define(module, "torch_head_scores", head_scores);
  define(module, "torch_head_picks", head_picks);
  define(module, "torch_head_divergence", head_divergence);
  define(module, "torch_kept_logits_bytes", kept_logits_bytes);
  define(module, "torch_scale_gradient", scale_gradient);
  module.attr("torch_shard_agreement_values") = ops::kShardAgreementValues;
  module.def("cpu_has_matrix_unit", ops::cpu_has_matrix_unit);
}

}  // namespace softlane::python::torch
