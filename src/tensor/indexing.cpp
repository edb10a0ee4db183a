// Indexing, by PyTorch's rules: integers and slices give a view, and tensors then pick from that.

#include "tensor/promotion.h"
#include "tensor/views.h"

namespace softlane {

using namespace detail;

namespace {

constexpr std::string_view kIndex = "index";

std::int64_t wrap_index(std::int64_t index, std::size_t dim, std::int64_t size) {
  if (index < -size || index >= size) {
    fail<IndexError>(kIndex, "index ", index, " is out of bounds for dimension ", dim,
                     " with size ", size);
  }
  return index < 0 ? index + size : index;
}

/// The positions that an index tensor picks in one dim of the view.
struct Picks {
  std::size_t dim;
  Dims shape;
  std::vector<std::int64_t> positions;
};

/// What a list of indices comes to.
struct Selection {
  Selection(const Tensor& x, const std::vector<Index>& indices) : source_(x.state().geometry) {
    view.offset = source_.offset;
    std::size_t named = 0;
    int ellipses = 0;
    for (const Index& index : indices) {
      const auto* const tensor = std::get_if<Tensor>(&index);
      const bool is_mask = tensor != nullptr && tensor->dtype() == DType::kBool;
      ellipses += std::holds_alternative<Ellipsis>(index) ? 1 : 0;
      if (std::holds_alternative<Ellipsis>(index) || std::holds_alternative<NewAxis>(index))
        continue;
      named += is_mask ? tensor->ndim() : 1;
      if (tensor != nullptr && tensor->device() != Device{})
        common_device(kIndex, "the tensor", x, "the index", *tensor, false);
    }
    if (named > source_.shape.size())
      fail<IndexError>(kIndex, "too many indices for a tensor of shape ", x.shape());
    if (ellipses > 1)
      fail<IndexError>(kIndex, "there are ", ellipses, " ellipses, but at most one is allowed");
    unnamed_ = source_.shape.size() - named;
    for (const Index& index : indices) std::visit([&](const auto& part) { take(part); }, index);
    while (dim_ < source_.shape.size()) keep_dim();
  }

  Geometry view;
  const char* name = "AliasBackward0";
  std::vector<Picks> picks;

 private:
  void add_dim(std::int64_t size, std::int64_t stride) {
    view.shape.push_back(size);
    view.strides.push_back(stride);
  }

  void keep_dim() {
    add_dim(source_.shape[dim_], source_.strides[dim_]);
    ++dim_;
  }

  void take(std::int64_t index) {
    view.offset += wrap_index(index, dim_, source_.shape[dim_]) * source_.strides[dim_];
    ++dim_;
    name = "SelectBackward0";
  }

  void take(const Slice& slice) {
    if (slice.step <= 0)
      fail<ValueError>(kIndex, "a slice's step is ", slice.step, ", but must be 1 or more");
    const std::int64_t size = source_.shape[dim_];
    const auto clamp = [&](std::int64_t at) {
      return std::clamp<std::int64_t>(at < 0 ? at + size : at, 0, size);
    };
    const std::int64_t start = clamp(slice.start.value_or(0));
    const std::int64_t stop = clamp(slice.stop.value_or(size));
    view.offset += start * source_.strides[dim_];
    add_dim(stop > start ? (stop - start - 1) / slice.step + 1 : 0,
            source_.strides[dim_++] * std::clamp<std::int64_t>(size, 1, slice.step));
    name = "SliceBackward0";
  }

  void take(Ellipsis /*all*/) {
    for (; unnamed_ > 0; --unnamed_) keep_dim();
  }

  void take(NewAxis /*one*/) {
    add_dim(1, dim_ < source_.shape.size() ? source_.shape[dim_] * source_.strides[dim_] : 1);
    name = "UnsqueezeBackward0";
  }

  void take(const Tensor& index) {
    if (index.dtype() == DType::kBool) return take_mask(index);
    if (index.dtype() != DType::kInt64) {
      fail<IndexError>(kIndex, "an index has dtype ", index.dtype(), ", but must be int64 or bool");
    }
    if (index.ndim() == 0) return take(index.item<std::int64_t>());
    Picks& own = picks.emplace_back(
        Picks{view.shape.size(), index.shape(), index.to_vector<std::int64_t>()});
    for (std::int64_t& position : own.positions)
      position = wrap_index(position, dim_, source_.shape[dim_]);
    keep_dim();
  }

  void take_mask(const Tensor& mask) {
    const Dims covered(std::span(source_.shape.begin() + dim_, mask.shape().size()));
    if (covered != mask.shape()) {
      fail<IndexError>(kIndex, "a mask has shape ", mask.shape(),
                       ", but the dims that it indexes are ", covered);
    }
    const std::vector<bool> is_set = mask.to_vector<bool>();
    const Dims steps = row_major_strides(covered);
    for (std::size_t d = 0; d < std::max<std::size_t>(covered.size(), 1); ++d) {
      Picks own{view.shape.size(), {}, {}};
      for (std::int64_t i = 0; i < mask.numel(); ++i) {
        if (is_set[i]) own.positions.push_back(covered.empty() ? 0 : i / steps[d] % covered[d]);
      }
      own.shape = std::ssize(own.positions);
      picks.push_back(std::move(own));
      covered.empty() ? add_dim(1, 1) : keep_dim();
    }
  }

  const Geometry& source_;
  std::size_t dim_ = 0;
  std::size_t unnamed_;
};

/// Moves the rows that index tensors pick, between a tensor of the view's shape and a dense one.
class Picker {
 public:
  Picker(std::vector<Picks> picks, const Dims& view_shape) : picks_(std::move(picks)) {
    for (const Picks& own : picks_) {
      try {
        picked_shape_ = broadcast_shape(kIndex, picked_shape_, own.shape);
      } catch (const ShapeError& error) {
        throw IndexError(error.what());
      }
      picked_dims_ |= core::DimSet{1} << own.dim;
    }
    dense_shape_ = picked_shape_;
    for (std::size_t d = 0; d < view_shape.size(); ++d) {
      if (!core::contains(picked_dims_, d)) dense_shape_.push_back(view_shape[d]);
    }
    check_creation(kIndex, dense_shape_, DType::kBool, {});
    // The picked dims take the place of the indexed ones if those are together, or else come first.
    const bool are_together = picks_.back().dim - picks_.front().dim + 1 == picks_.size();
    place_ = are_together ? picks_.front().dim : 0;
  }

  Dims result_shape() const { return as_result({dense_shape_, dense_shape_}).shape; }

  Tensor gather(const Tensor& view) const {
    const Tensor dense = allocate(dense_shape_, view.dtype(), view.device());
    move(arrays::Move::kGather, view, dense);
    return alias(dense, as_result(dense.state().geometry)).contiguous();
  }

  /// `values` broadcast to the result's shape.
  void scatter(arrays::Move how, const Tensor& view, const Tensor& values) const {
    const Tensor dense = allocate(dense_shape_, view.dtype(), view.device());
    copy_into(alias(dense, as_result(dense.state().geometry)), values);
    move(how, view, dense);
  }

 private:
  Geometry as_result(Geometry dense) const {
    for (Dims* dims : {&dense.shape, &dense.strides}) {
      std::int64_t* const rest = dims->begin() + picked_shape_.size();
      std::rotate(dims->begin(), rest, rest + place_);
    }
    return dense;
  }

  void move(arrays::Move how, const Tensor& view, const Tensor& dense) const {
    if (dense.numel() == 0) return;
    std::vector<arrays::Placed> rows(count_of(picked_shape_));
    for (std::size_t row = 0; row < rows.size(); ++row)
      rows[row] = {0, static_cast<std::int64_t>(row)};
    for (const Picks& own : picks_) {
      const Dims steps =
          broadcast({own.shape, row_major_strides(own.shape)}, picked_shape_).strides;
      core::Line positions;
      core::flatten(View(own.positions.data(), picked_shape_, steps), positions);
      const std::int64_t stride =
          view.strides()[own.dim] * static_cast<std::int64_t>(size_of(view.dtype()));
      for (auto& [offset, row] : rows) {
        offset += core::load_unaligned<std::int64_t>(positions.data + positions.axis.offset(row)) *
                  stride;
      }
    }
    if (how != arrays::Move::kGather) {
      std::stable_sort(rows.begin(), rows.end(),
                       [](const auto& a, const auto& b) { return a.offset < b.offset; });
    }
    Geometry first_row = view.state().geometry;
    for (const Picks& own : picks_) first_row.shape[own.dim] = 1;
    arrays::MoveProblem problem{
        how, rows, dense.state().storage->data, {}, count_of(first_row.shape)};
    core::flatten(alias(view, first_row).data(), problem.indexed);
    run_on(view.device(), problem, static_cast<double>(dense.numel()));
  }

  std::vector<Picks> picks_;
  core::DimSet picked_dims_ = 0;
  Dims picked_shape_;
  Dims dense_shape_;
  std::size_t place_;
};

/// As in NumPy, assigned values may have more dims than their place, of size 1.
Tensor without_leading_ones(Tensor values, std::size_t rank) {
  while (values.shape().size() > rank && values.shape()[0] == 1) values = values.squeeze(0);
  return values;
}

}  // namespace

Tensor Tensor::operator[](const Index& first) const { return index({first}); }

Tensor Tensor::index(const std::vector<Index>& indices) const {
  Selection selection(*this, indices);
  Tensor view = make_view(*this, selection.view, selection.name);
  if (selection.picks.empty()) return view;
  Picker picker(std::move(selection.picks), view.shape());
  Tensor result = picker.gather(view);
  if (!is_tracked({view})) return result;
  record(result, "IndexBackward0", {view},
         [picker = std::move(picker)](const Tensor& grad, std::size_t, const Node& node) {
           Tensor sums = zeros(Dims(node.inputs[0].shape), {grad.dtype(), grad.device()});
           picker.scatter(arrays::Move::kScatterAdd, sums, grad);
           return sums;
         });
  return result;
}

void Tensor::index_put_(const std::vector<Index>& indices, const Operand& values) const {
  constexpr std::string_view kOp = "index_put_";
  Selection selection(*this, indices);
  const Tensor view = make_view(*this, selection.view, selection.name);
  if (values.is_number()) check_fill(kOp, values, dtype());
  if (selection.picks.empty()) {
    view.copy_(without_leading_ones(values.tensor(), view.shape().size()));
    return;
  }
  const Picker picker(std::move(selection.picks), view.shape());
  const Dims shape = picker.result_shape();
  const Tensor source = without_leading_ones(values.tensor(), shape.size());
  if (broadcast_shape(kOp, shape, source.shape()) != shape) {
    fail<ShapeError>(kOp, "values has shape ", source.shape(), ", but must broadcast to ", shape);
  }
  check_writable(kOp, view, source);
  if (!is_floating(dtype()) || !is_tracked({view, source})) {
    picker.scatter(arrays::Move::kScatter, view, source);
    ++state().storage->version;
    return;
  }
  const Tensor result = copy_of(view, dtype());
  picker.scatter(arrays::Move::kScatter, result, source);
  record(result, "IndexPutBackward0", {view, source},
         [picker](const Tensor& grad, std::size_t input, const Node&) {
           if (input == 1) return picker.gather(grad);
           Tensor elsewhere = copy_of(grad, grad.dtype());
           picker.scatter(arrays::Move::kScatter, elsewhere, Operand(0).tensor());
           return elsewhere;
         });
  view.copy_(result);
}

}  // namespace softlane
