// The backward pass: each node runs once, when all that use its result have run.
#include <limits>
#include <unordered_map>

#include "tensor/graph.h"

namespace softlane {
namespace {

using namespace detail;

/// Whether nothing else can see the tensor's memory.
bool is_unshared(const Tensor& x) {
  return x.is_only_handle() && x.state().storage.use_count() == 1 &&
         !x.state().storage->is_borrowed();
}

void accumulate_into_leaf(const Tensor& leaf, Tensor grad) {
  if (!leaf.requires_grad()) return;
  if (grad.dtype() != leaf.dtype() || grad.device() != leaf.device()) {
    fail<Error>("backward", "a parameter was moved to ", leaf.dtype(), " on ", leaf.device(),
                " after the forward pass; move it before");
  }
  const Tensor sum = leaf.grad();
  if (grad.shape() != leaf.shape() || (sum.defined() && sum.shape() != leaf.shape())) {
    fail<ShapeError>("backward", "a parameter was given data of shape ", leaf.shape(),
                     " after a forward pass, or while it had a gradient; set its grad to None, and "
                     "run the forward pass again");
  }
  if (sum.defined()) {
    sum.add_(grad);
  } else if (is_unshared(grad) && grad.is_contiguous() && leaf.is_contiguous()) {
    leaf.state().exchange_grad(std::move(grad));
  } else {
    Tensor copy = allocate_like(leaf, leaf.dtype());
    copy_into(copy, grad);
    leaf.state().exchange_grad(std::move(copy));
  }
}

/// The thread that holds the node may need Python's lock to go on, so the wait gives that up.
std::unique_lock<std::mutex> take_turn(Node& node) {
  std::unique_lock lock(node.mutex, std::try_to_lock);
  if (!lock.owns_lock()) {
    const LongWork waiting(std::numeric_limits<double>::infinity());
    lock.lock();
  }
  return lock;
}

class BackwardPass {
 public:
  /// With `wanted`, only the gradients of those nodes are found, and no leaf's is changed.
  BackwardPass(const Tensor& output, const Tensor& gradient, const std::vector<Tensor>* wanted) {
    if (!output.requires_grad()) {
      fail<Error>("backward",
                  "the tensor does not require a gradient, so there is nothing to differentiate");
    }
    if (!gradient.defined() && output.numel() != 1) {
      fail<ShapeError>("backward", "the tensor has shape ", output.shape(),
                       ", but must have one element, or be given a gradient of that shape");
    }
    if (gradient.defined() && gradient.shape() != output.shape()) {
      fail<ShapeError>("backward", "gradient has shape ", gradient.shape(), ", but must have ",
                       output.shape(), ", as the tensor has");
    }
    // Every use of a tensor is then an edge, that of the caller too.
    start_ = output.detach();
    Node& start = record(start_, "Start", {output},
                         [](const Tensor& grad, std::size_t, const Node&) { return grad; });
    Progress& first = progress_[&start];
    first.grad = gradient.defined() ? gradient.detach()
                                    : ones(output.shape(), {output.dtype(), output.device()});
    is_selective_ = wanted != nullptr;
    for (std::size_t i = 0; is_selective_ && i < wanted->size(); ++i) {
      const Tensor& input = (*wanted)[i];
      if (!input.requires_grad())
        fail<Error>("grad", "inputs[", i, "] does not require a gradient");
      wanted_.push_back(node_of(input));
      progress_[wanted_.back().get()].is_wanted = true;
    }
    survey(start);
  }

  std::vector<Tensor> run(bool retain_graph) {
    const NoGrad no_grad;
    const Autocast on_cpu(DeviceType::kCpu, std::nullopt);
    const Autocast on_gpu(DeviceType::kCuda, std::nullopt);
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) step(**node, retain_graph);
    std::vector<Tensor> results;
    results.reserve(wanted_.size());
    for (const std::shared_ptr<Node>& node : wanted_) {
      const Tensor& grad = progress_[node.get()].grad;
      results.push_back(grad.defined() ? copy_of(grad, grad.dtype()) : grad);
    }
    return results;
  }

 private:
  struct Progress {
    Tensor grad;
    bool is_seen = false;
    bool is_wanted = false;
    /// Whether a gradient that is wanted comes from this node's.
    bool is_needed = false;
  };

  /// Lists the nodes so that each comes after its inputs.
  void survey(Node& start) {
    std::vector<std::pair<Node*, std::size_t>> path = {{&start, 0}};
    while (!path.empty()) {
      auto& [node, next] = path.back();
      if (next < node->inputs.size()) {
        Node* const input = node->inputs[next++].node.get();
        if (input != nullptr && !std::exchange(progress_[input].is_seen, true))
          path.emplace_back(input, 0);
        continue;
      }
      Progress& own = progress_[node];
      own.is_needed =
          !is_selective_ || own.is_wanted ||
          std::any_of(node->inputs.begin(), node->inputs.end(), [&](const Node::Edge& edge) {
            return edge.node != nullptr && progress_[edge.node.get()].is_needed;
          });
      order_.push_back(node);
      path.pop_back();
    }
  }

  void step(Node& node, bool retain_graph) {
    Progress& own = progress_[&node];
    if (!own.is_needed) return;
    Tensor grad = own.is_wanted ? own.grad : std::move(own.grad);
    const std::unique_lock turn = take_turn(node);
    if (!node.leaf.defined()) ++node.passes;
    if (node.leaf.defined() && !is_selective_)
      return accumulate_into_leaf(node.leaf, std::move(grad));
    bool has_run = false;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Node::Edge& edge = node.inputs[i];
      if (edge.node == nullptr) continue;
      Progress& input = progress_[edge.node.get()];
      if (!input.is_needed) continue;
      Tensor part =
          sum_to(node.derivative(grad, i, node), Dims(edge.shape)).to(edge.dtype).to(edge.device);
      input.grad = input.grad.defined() ? input.grad + part : std::move(part);
      has_run = true;
    }
    if (retain_graph || !has_run || node.values.empty()) return;
    node.values.clear();
    node.is_freed = true;
  }

  Tensor start_;
  bool is_selective_;
  std::vector<std::shared_ptr<Node>> wanted_;
  std::unordered_map<const Node*, Progress> progress_;
  std::vector<Node*> order_;
};

}  // namespace

void Tensor::backward(const Tensor& gradient, bool retain_graph) const {
  BackwardPass(*this, gradient, nullptr).run(retain_graph);
}

std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                         const Tensor& gradient, bool retain_graph) {
  return BackwardPass(output, gradient, &inputs).run(retain_graph);
}

}  // namespace softlane
