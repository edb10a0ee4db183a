// The record of how tensors were computed, which backward() walks.
#pragma once

#include <functional>
#include <vector>

#include "softlane/autograd.h"
#include "tensor/compute.h"

namespace softlane::detail {

/// The gradient of input number `input`, from that of the result. It may have the result's shape,
/// dtype and device: it is summed over what was broadcast, and converted.
using Derivative = std::function<Tensor(const Tensor& grad, std::size_t input, const Node& node)>;

/// One operation.
struct Node {
  struct Edge {
    /// Null if the input needs no gradient.
    std::shared_ptr<Node> node;
    std::vector<std::int64_t> shape;
    DType dtype = DType::kFloat32;
    Device device;
  };
  struct Saved {
    Tensor value;
    std::uint64_t version;
  };

  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  /// Keeps a value for the derivative, without its history. It need not be defined.
  Node& save(const Tensor& value);
  /// Throws if it has been changed in place since, or freed by a backward pass.
  const Tensor& saved(std::size_t i) const;

  /// PyTorch's, such as "AddBackward0".
  const char* name = "AccumulateGrad";
  std::vector<Edge> inputs;
  Derivative derivative;
  std::vector<Saved> values;
  bool is_freed = false;
  /// The backward passes that have come to it, for a derivative that finds all gradients at once.
  std::uint64_t passes = 0;
  /// For the node that a leaf's gradient ends in.
  Tensor leaf;
  /// Held by the backward pass that runs this node.
  std::mutex mutex;
};

/// Null for a leaf. A view's is brought up to date with changes in place.
const std::shared_ptr<Node>& history_of(const Tensor& x);

/// Where the gradient of `x` goes: its history, or the one node that a leaf's gradient ends in.
std::shared_ptr<Node> node_of(const Tensor& x);

/// Whether an operation on these is to be recorded. They need not be defined.
bool is_tracked(Inputs inputs);

/// Makes the operation the history of `result`, which is new.
Node& record(const Tensor& result, const char* name, Inputs inputs, Derivative derivative);

/// Zeros, and `grad` where a view of `part` lies in a tensor of `whole`.
Tensor embed(const Tensor& grad, const Geometry& part, const Geometry& whole);

/// Throws unless `target` may be changed in place, with values that come from `source`.
void check_writable(std::string_view op, const Tensor& target, const Tensor& source = {});

/// Notes that `target` now holds the values of `source`, as broadcast and converted.
void record_overwrite(const Tensor& target, const Tensor& source, const char* name);

}  // namespace softlane::detail
