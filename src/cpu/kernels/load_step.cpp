#include "cpu/kernels/load_step.h"

#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

/// A byte for each lane of a register.
using FloatFlags [[gnu::vector_size(kLanes<float>)]] = std::uint8_t;
using DoubleFlags [[gnu::vector_size(kLanes<double>)]] = std::uint8_t;

template <class Real>
void read_booleans(const std::byte* from, std::ptrdiff_t stride, int count, Real* mask) {
  using V = Vec<Real>;
  using Bits = typename V::Bits;
  using Flags = std::conditional_t<std::is_same_v<Real, float>, FloatFlags, DoubleFlags>;
  const Bits hidden = V::to_bits((-core::infinity<V>()).part[0]);
  int c = 0;
  for (; stride == 1 && c + V::kSize <= count; c += V::kSize) {
    const auto is_false = core::load_unaligned<Flags>(from + c) == 0;
    store<Real>(mask + c, V(V::from_bits(__builtin_convertvector(is_false, Bits) & hidden)));
  }
  for (; c < count; ++c) mask[c] = from[c * stride] == std::byte{0} ? -core::infinity<Real>() : 0;
}

}  // namespace

template <class Real>
int read_mask(const core::LoadStep& load_step, std::int64_t row, const Block& block, Real* mask) {
  int count = block.classes;
  if (load_step.is_causal) {
    const std::int64_t seen = load_step.positions.offset(row) + 1 - block.first;
    if (seen < count) count = seen > 0 ? static_cast<int>(seen) : 0;
  }
  if (mask == nullptr) return count;

  const core::Matrix& matrix = load_step.mask;
  std::byte* const start = matrix.data + matrix.rows.offset(row);
  if (matrix.dtype == DType::kBool) {
    const std::ptrdiff_t stride = matrix.classes.stride();
    read_booleans(start + block.first * stride, stride, count, mask);
  } else {
    read_line(start, matrix.dtype, matrix.classes, block.first, count, mask);
  }
  using V = Vec<Real>;
  while (count >= V::kSize &&
         all_of(equal(load<Real, V>(mask + count - V::kSize), -core::infinity<V>()))) {
    count -= V::kSize;
  }
  return count;
}

template <class Real>
void scale_and_mask(const core::Scaling& scaling, const Real* mask, int count, Real* logits) {
  using C = Chunk<Real>;
  const core::Scaler<Real> scaler(scaling);
  for (int c = 0; c < count; c += C::kSize) {
    const C x = scaler(load<Real, C>(logits + c));
    store<Real>(logits + c, mask != nullptr ? core::masked(x, load<Real, C>(mask + c)) : x);
  }
}

template <class Real>
void back_through_cap(const core::Scaling& scaling, const Real* logits, int count, Real* gradient) {
  using C = Chunk<Real>;
  const core::Scaler<Real> scaler(scaling);
  for (int c = 0; c < count; c += C::kSize) {
    store<Real>(gradient + c,
                scaler.through_cap(load<Real, C>(gradient + c), load<Real, C>(logits + c)));
  }
}

template int read_mask(const core::LoadStep&, std::int64_t, const Block&, float*);
template int read_mask(const core::LoadStep&, std::int64_t, const Block&, double*);
template void scale_and_mask(const core::Scaling&, const float*, int, float*);
template void scale_and_mask(const core::Scaling&, const double*, int, double*);
template void back_through_cap(const core::Scaling&, const float*, int, float*);
template void back_through_cap(const core::Scaling&, const double*, int, double*);

}  // namespace softlane::cpu::SOFTLANE_ISA
