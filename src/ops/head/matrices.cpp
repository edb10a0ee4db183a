#include "ops/head/matrices.h"

#include <cstring>
#include <new>

#include "core/convert.h"
#include "core/dispatch.h"
#include "core/os.h"
#include "cuda/cublas.h"
#include "ops/last_dim.h"

namespace softlane::ops {
namespace head {
namespace {

constexpr std::int64_t kScratchAlignment = 128;

std::int64_t bytes_of(DType dtype) { return static_cast<std::int64_t>(size_of(dtype)); }

/// The elements from one row to the next, if the rows are dense and do not overlap, and else 0.
std::int64_t library_pitch(const StridedMatrix& x) {
  const std::int64_t size = bytes_of(x.dtype);
  if (x.columns > 1 && x.column_stride != size) return 0;
  if (x.rows <= 1) return std::max(x.columns, std::int64_t{1});
  return x.row_stride >= x.columns * size ? x.row_stride / size : 0;
}

cuda::cublas::Factor factor_of(const StridedMatrix& x) {
  const bool is_transposed = library_pitch(x) == 0;
  return {x.data, is_transposed, library_pitch(is_transposed ? x.transposed() : x)};
}

/// out = a b, or out += a b.
void multiply_on_gpu(const StridedMatrix& a, const StridedMatrix& b, const StridedMatrix& out,
                     bool adds, cuda::Stream stream) {
  if (library_pitch(out) == 0) {
    return multiply_on_gpu(b.transposed(), a.transposed(), out.transposed(), adds, stream);
  }
  cuda::cublas::multiply({.dtype = a.dtype,
                          .out_dtype = out.dtype,
                          .m = out.rows,
                          .n = out.columns,
                          .k = a.columns,
                          .a = factor_of(a),
                          .b = factor_of(b),
                          .out = out.data,
                          .out_pitch = library_pitch(out),
                          .adds = adds},
                         stream);
}

/// The C library reuses small blocks well, and large ones come from the cache.
bool is_cached(std::size_t bytes) { return bytes >= cpu::kCachedFromBytes; }

}  // namespace

std::int64_t pitch_for(std::int64_t columns, DType dtype) {
  return ((columns * bytes_of(dtype) + kScratchAlignment - 1) / kScratchAlignment | 1) *
         kScratchAlignment;
}

StridedMatrix matrix_of(const View& view) {
  auto* const data = static_cast<std::byte*>(const_cast<void*>(view.data()));
  const std::int64_t size = bytes_of(view.dtype());
  const Dims& shape = view.shape();
  if (view.rank() == 1) return {data, view.dtype(), 1, shape[0], 0, view.strides()[0] * size};
  return {
      data, view.dtype(), shape[0], shape[1], view.strides()[0] * size, view.strides()[1] * size};
}

TokenRows::TokenRows(const View& view) {
  core::Matrix folded;
  fold_rows(view, true, folded);
  axis = folded.rows;
  const std::size_t last = view.rank() - 1;
  matrix = {folded.data,        view.dtype(),  rows_of(view).numel(),
            view.shape()[last], axis.stride(), view.strides()[last] * bytes_of(view.dtype())};
}

Matrices::Matrices(std::string_view op, Device device, const HeadOptions& options,
                   const Context& context)
    : op_(op), device_(device), options_(options), context_(context) {}

Matrices::~Matrices() {
  for (const cpu::MemoryBlock& block : blocks_) {
    if (block.data == nullptr) continue;
    if (options_.memory != nullptr) {
      options_.memory->deallocate(block.data, block.bytes, kScratchAlignment);
    } else {
      is_cached(block.bytes) ? cpu::release_block(block) : os::free(block.data);
    }
  }
}

std::byte* Matrices::allocate_bytes(std::int64_t count, std::int64_t size) {
  constexpr std::int64_t kMostBytes = std::int64_t{1} << 58U;
  if (count > kMostBytes / size) {
    core::fail<MemoryError>(op_, "could not allocate ", count, " times ", size,
                            " bytes of scratch memory");
  }
  const auto bytes = static_cast<std::size_t>((count * size | (kScratchAlignment - 1)) + 1);
  if (options_.memory == nullptr && device_.type == DeviceType::kCuda) {
    return buffers_.emplace_back(bytes, stream()).data();
  }
  cpu::MemoryBlock& block = blocks_.emplace_back();
  if (options_.memory == nullptr) {
    block =
        is_cached(bytes) ? cpu::acquire_block(bytes) : cpu::MemoryBlock{os::allocate(bytes), bytes};
  } else {
    try {
      block = {options_.memory->allocate(bytes, kScratchAlignment), bytes};
    } catch (const std::bad_alloc&) {
      block = {};
    }
  }
  if (block.data == nullptr) {
    core::fail<MemoryError>(op_, "could not allocate ", bytes, " bytes of scratch memory");
  }
  return static_cast<std::byte*>(block.data);
}

StridedMatrix Matrices::allocate(DType dtype, std::int64_t rows, std::int64_t columns) {
  const std::int64_t pitch = pitch_for(columns, dtype);
  return {allocate_bytes(rows, pitch), dtype, rows, columns, pitch, bytes_of(dtype)};
}

MutableView Matrices::view_of(const StridedMatrix& matrix) const {
  const std::int64_t size = bytes_of(matrix.dtype);
  return {matrix.data,
          matrix.dtype,
          {matrix.rows, matrix.columns},
          {matrix.row_stride / size, matrix.column_stride / size},
          device_};
}

bool Matrices::can_multiply(const StridedMatrix& matrix, DType dtype) const {
  if (!has_library()) return true;
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(matrix.data) % size_of(dtype) == 0;
  return matrix.dtype == dtype && is_aligned &&
         (library_pitch(matrix) != 0 || library_pitch(matrix.transposed()) != 0);
}

void Matrices::multiply(const core::ProductProblem& problem) const {
  if (!has_library()) return cpu::run(problem, context_);
  const StridedMatrix& a = problem.a.values;
  const StridedMatrix b = problem.b.values.transposed();
  const StridedMatrix& out = problem.out;
  if (out.rows == 0 || out.columns == 0) return;
  const bool adds = problem.addend.data != nullptr;
  if ((adds || a.columns == 0) && problem.addend.data != out.data) copy({{problem.addend}, out});
  if (a.columns == 0) return;
  if (options_.products == nullptr) return multiply_on_gpu(a, b, out, adds, stream());
  // The stride of a dim of size 1 may be anything so far.
  const auto plain = [&](StridedMatrix x) {
    const cuda::cublas::Factor factor = factor_of(x);
    x.row_stride = bytes_of(x.dtype) * (factor.is_transposed ? 1 : factor.pitch);
    x.column_stride = bytes_of(x.dtype) * (factor.is_transposed ? factor.pitch : 1);
    return view_of(x);
  };
  options_.products->multiply(plain(a), plain(b), plain(out), adds);
}

void Matrices::to_host(void* to, const void* from, std::size_t bytes) const {
  if (device_.type == DeviceType::kCuda) return cuda::copy_to_host(to, from, stream(), bytes);
  std::memcpy(to, from, bytes);
}

void Matrices::to_device(void* to, const void* from, std::size_t bytes) const {
  if (device_.type == DeviceType::kCuda) return cuda::copy_to_device(to, stream(), from, bytes);
  std::memcpy(to, from, bytes);
}

}  // namespace head

bool cpu_has_matrix_unit() { return os::processor().has_matrix_unit; }

void scale_gradient(const View& gradient, const View& factor, const MutableView& out,
                    const Context& context) {
  constexpr std::string_view kOp = "scale_gradient";
  const Named from{"gradient", &gradient};
  const Named by{"factor", &factor};
  const Named to{"out", &out};
  check_floating(kOp, {from, by, to});
  check_devices(kOp, {from, by, to}, context);
  check_shape(kOp, by, Dims(), "a single number");
  check_shape(kOp, to, gradient.shape(), "the shape of gradient");
  check_overlap(kOp, to, {from}, {by});
  if (out.numel() == 0) return;

  const HeadOptions defaults;
  head::Matrices matrices(kOp, out.device(), defaults, context);
  const auto one_by_one = [](const View& x) {
    return head::matrix_of(View(x.data(), x.dtype(), 1, {}, x.device()));
  };
  const head::StridedMatrix wide = matrices.allocate(DType::kFloat64, 1, 1);
  matrices.copy({{one_by_one(factor)}, wide});
  const auto* const multiplier = reinterpret_cast<const double*>(wide.data);
  if (out.rank() == 0)
    return matrices.copy({{one_by_one(gradient)}, one_by_one(out), {}, {}, multiplier});
  const bool is_in_place = out.data() == gradient.data() && out.dtype() == gradient.dtype();
  if (is_in_place && out.device().type == DeviceType::kCpu && *multiplier == 1) return;
  const head::TokenRows source(gradient);
  const head::TokenRows target(out);
  matrices.copy({{source.matrix}, target.matrix, {&source.axis}, {&target.axis}, multiplier});
}

}  // namespace softlane::ops
