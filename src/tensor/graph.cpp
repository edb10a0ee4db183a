#include "tensor/graph.h"

#include "ops/overlap.h"
#include "tensor/release.h"

namespace softlane {

namespace {
thread_local bool grad_is_enabled = true;
}

bool is_grad_enabled() { return grad_is_enabled; }

void set_grad_enabled(bool enabled) { grad_is_enabled = enabled; }

namespace detail {
namespace {

/// Zeros with the strides of `geometry`, in no more memory than it spans.
Tensor zeros_laid_out(const Geometry& geometry, const Tensor& like, bool needs_zeros) {
  std::int64_t before = 0;
  std::int64_t after = 0;
  for (std::size_t d = 0; d < geometry.shape.size(); ++d) {
    const std::int64_t reach =
        std::max<std::int64_t>(geometry.shape[d] - 1, 0) * geometry.strides[d];
    (reach < 0 ? before : after) += std::abs(reach);
  }
  Tensor result = alias(allocate(before + 1 + after, like.dtype(), like.device()),
                        {geometry.shape, geometry.strides, before});
  if (needs_zeros) copy_into(result, Operand(0).tensor());
  return result;
}

/// The elements of `laid_out`, which stands for a tensor of `whole`, that a view of `part` has.
Tensor part_of(const Tensor& laid_out, const Geometry& part, const Geometry& whole) {
  return alias(laid_out, {part.shape, part.strides,
                          laid_out.state().geometry.offset + part.offset - whole.offset});
}

Node::Edge edge_to(const Tensor& x) {
  if (!x.defined() || !x.requires_grad()) return {};
  return {node_of(x), {x.shape().begin(), x.shape().end()}, x.dtype(), x.device()};
}

}  // namespace

Node::~Node() {
  for (Edge& edge : inputs) release_without_recursion(std::move(edge.node));
}

Node& Node::save(const Tensor& value) {
  values.push_back(value.defined() ? Saved{value.detach(), value.state().storage->version}
                                   : Saved{});
  return *this;
}

const Tensor& Node::saved(std::size_t i) const {
  if (is_freed) {
    fail<Error>("backward", "the values that ", name,
                " needs were freed by an earlier backward pass; give that one retain_graph=True");
  }
  const auto& [value, version] = values[i];
  if (value.defined() && value.state().storage->version != version) {
    fail<Error>("backward", "a tensor of shape ", value.shape(), " that ", name,
                " needs has been modified by an inplace operation; change a clone() of it instead");
  }
  return value;
}

const std::shared_ptr<Node>& history_of(const Tensor& x) {
  TensorState& state = x.state();
  const Tensor& root = root_of(x);
  if (root.is(x) || state.is_untracked_view) return state.history;
  const std::uint64_t version = state.storage->version;
  if (state.history_version == version) return state.history;

  std::shared_ptr<Node> outdated;
  const std::lock_guard lock(state.mutex);
  if (state.history_version != version && root.requires_grad()) {
    outdated = state.history;
    record(x, "AsStridedBackward0", {root},
           [part = state.geometry, whole = root.state().geometry](
               const Tensor& grad, std::size_t, const Node&) { return embed(grad, part, whole); });
  }
  state.history_version = version;
  return state.history;
}

std::shared_ptr<Node> node_of(const Tensor& x) {
  if (const std::shared_ptr<Node>& history = history_of(x)) return history;
  TensorState& state = x.state();
  const std::lock_guard lock(state.mutex);
  std::shared_ptr<Node> node = state.accumulator.lock();
  if (node == nullptr) {
    state.accumulator = node = std::make_shared<Node>();
    node->leaf = x;
  }
  return node;
}

bool is_tracked(Inputs inputs) {
  return is_grad_enabled() && std::any_of(inputs.begin(), inputs.end(), [](const Tensor& x) {
           return x.defined() && x.requires_grad();
         });
}

Node& record(const Tensor& result, const char* name, Inputs inputs, Derivative derivative) {
  auto node = std::make_shared<Node>();
  node->name = name;
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) node->inputs.push_back(edge_to(input));
  node->derivative = std::move(derivative);
  return *(result.state().history = std::move(node));
}

Tensor embed(const Tensor& grad, const Geometry& part, const Geometry& whole) {
  Tensor result = zeros_laid_out(whole, grad, grad.numel() < count_of(whole.shape));
  if (grad.numel() > 0) copy_into(part_of(result, part, whole), grad);
  return result;
}

void check_writable(std::string_view op, const Tensor& target, const Tensor& source) {
  TensorState& state = target.state();
  if (state.storage->is_read_only) {
    fail<ValueError>(
        op, "the tensor shares the memory of a read-only array; change a clone() of it instead");
  }
  if (!target.is_contiguous() && ops::may_overlap_itself(target.data())) {
    fail<ShapeError>(op, "the tensor has strides ", target.strides(),
                     ", so its elements overlap; change a clone() of it instead");
  }
  const Tensor& root = root_of(target);
  if (!is_tracked({root, source}) || !is_floating(target.dtype())) return;
  if (root.requires_grad() && root.is_leaf()) {
    fail<Error>(op, root.is(target) ? "" : "a view of ",
                "a leaf that requires a gradient cannot be changed in place, except under no_grad");
  }
  if (state.is_untracked_view) {
    fail<Error>(op,
                "a view that was taken under no_grad can be changed in place only under no_grad");
  }
  if (!root.is_contiguous() && ops::may_overlap_itself(root.data())) {
    fail<ShapeError>(
        op, "the tensor is a view of one whose elements overlap; change a clone() of it instead");
  }
}

void record_overwrite(const Tensor& target, const Tensor& source, const char* name) {
  TensorState& state = target.state();
  const Tensor& root = root_of(target);
  if (is_tracked({root, source}) && is_floating(target.dtype())) {
    if (root.is(target)) {
      record(target, name, {target, source},
             [](const Tensor& grad, std::size_t input, const Node&) {
               return input == 1 ? grad : zeros(grad.shape(), {grad.dtype(), grad.device()});
             });
    } else {
      record(root, "CopySlices", {root, source},
             [part = state.geometry, whole = root.state().geometry](
                 const Tensor& grad, std::size_t input, const Node&) {
               Tensor laid_out = embed(grad, whole, whole);
               Tensor overwritten = part_of(laid_out, part, whole);
               if (input == 1) return overwritten;
               copy_into(overwritten, Operand(0).tensor());
               return laid_out;
             });
    }
  }
  ++state.storage->version;
}

}  // namespace detail

using detail::fail;

bool Tensor::requires_grad() const {
  return state().wants_grad || detail::history_of(*this) != nullptr;
}

bool Tensor::is_leaf() const { return detail::history_of(*this) == nullptr; }

const Tensor& Tensor::requires_grad_(bool requires_grad) const {
  constexpr std::string_view kOp = "requires_grad_";
  if (!is_leaf()) {
    if (requires_grad) return *this;
    fail<Error>(kOp, "the tensor is not a leaf; use detach() to get one without a gradient");
  }
  if (requires_grad && !is_floating(dtype())) {
    fail<DTypeError>(kOp, "the tensor has dtype ", dtype(),
                     ", but only floating ones can require a gradient");
  }
  if (requires_grad && !is_contiguous() && ops::may_overlap_itself(data())) {
    fail<ShapeError>(kOp, "the tensor has strides ", strides(),
                     ", so its elements overlap; use a clone() of it");
  }
  state().wants_grad = requires_grad;
  // From now on its gradient is its own, and no part of another tensor's.
  if (requires_grad) {
    state().base = {};
    state().is_untracked_view = false;
  }
  return *this;
}

Tensor Tensor::grad() const {
  const std::lock_guard lock(state().mutex);
  return state().grad;
}

void Tensor::set_grad(const Tensor& grad) const {
  if (grad.defined() &&
      (grad.shape() != shape() || grad.dtype() != dtype() || grad.device() != device())) {
    fail<ShapeError>("grad", "the gradient is ", grad.shape(), " of ", grad.dtype(), " on ",
                     grad.device(), ", but must be ", shape(), " of ", dtype(), " on ", device(),
                     ", as the tensor is");
  }
  // A history, or a base, could lead back to this tensor and keep it alive for ever.
  const bool is_plain =
      !grad.defined() || (!grad.requires_grad() && !grad.state().base.defined() && !grad.is(*this));
  state().exchange_grad(is_plain ? grad : grad.detach());
}

Tensor Tensor::detach() const { return detail::alias(*this, state().geometry); }

}  // namespace softlane
