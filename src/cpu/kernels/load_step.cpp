#include "cpu/kernels/load_step.h"

#include <cstring>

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
  // A table, as a branch on the mask would be mispredicted.
  const Real values[2] = {0, -core::infinity<Real>()};
  for (; c < count; ++c) mask[c] = values[from[c * stride] == std::byte{0} ? 1 : 0];
}

template <class Real>
void read_boolean_panel(const core::Matrix& mask, const Block& block, const Panel<Real>& panel) {
  mask.rows.for_each_run(panel.first_row, panel.rows, [&](int row, int rows, std::int64_t offset) {
    for (int c = 0; c < block.classes; ++c) {
      read_booleans(mask.data + offset + mask.classes.offset(block.first + c), mask.rows.stride(),
                    rows, panel.data + c * panel.pitch + row);
    }
  });
}

/// Sets the classes after each row's position to -inf.
template <class Real>
void hide_future(const core::Axis& positions, const Block& block, const Panel<Real>& logits) {
  using C = Quad<Real>;
  for (int first = 0; first < logits.rows; first += C::kSize) {
    C last_seen(0);
    const int rows = logits.rows - first < C::kSize ? logits.rows - first : C::kSize;
    positions.for_each_run(
        logits.first_row + first, rows, [&](int row, int count, std::int64_t offset) {
          for (int i = 0; i < count; ++i) {
            last_seen.set_lane(row + i,
                               static_cast<Real>(offset + i * positions.stride() - block.first));
          }
        });
    for (int c = 0; c < block.classes; ++c) {
      Real* const x = logits.data + c * logits.pitch + first;
      store<Real>(x, select(less(last_seen, C(static_cast<Real>(c))), -core::infinity<C>(),
                            load<Real, C>(x)));
    }
  }
}

/// Takes `count` logits through the load step. `addend(i)` is a Quad of the addend from place i
/// on.
template <class Real, class Addend>
SOFTLANE_INLINE void apply(const core::Scaler<Real>& scaler, core::Addend kind, int count,
                           Real* logits, Addend&& addend) {
  using C = Quad<Real>;
  const auto loop = [&]<core::Addend kKind>() SOFTLANE_INLINE_LAMBDA {
    for (int i = 0; i < count; i += C::kSize) {
      C x = scaler(load<Real, C>(logits + i));
      if constexpr (kKind != core::Addend::kNone) x = core::with_addend<kKind>(x, addend(i));
      store<Real>(logits + i, x);
    }
  };
  switch (kind) {
    case core::Addend::kNone:
      return loop.template operator()<core::Addend::kNone>();
    case core::Addend::kMask:
      return loop.template operator()<core::Addend::kMask>();
    case core::Addend::kBias:
      return loop.template operator()<core::Addend::kBias>();
    case core::Addend::kFactor:
      if constexpr (std::is_same_v<Real, double>) loop.template operator()<core::Addend::kFactor>();
  }
}

}  // namespace

template <class Real>
void read_addend(const core::Matrix& addend, std::int64_t row, std::int64_t first, int count,
                 Real* line) {
  std::byte* const start = addend.data + addend.rows.offset(row);
  if (addend.dtype != DType::kBool) {
    return read_line(start, addend.dtype, addend.classes, first, count, line);
  }
  addend.classes.for_each_run(first, count, [&](int position, int length, std::int64_t offset) {
    read_booleans(start + offset, addend.classes.stride(), length, line + position);
  });
}

template <class Real>
int read_mask(const core::LoadStep& load_step, std::int64_t row, const Block& block, Real* mask) {
  int count = block.classes;
  if (load_step.is_causal) {
    const std::int64_t seen = load_step.positions.offset(row) + 1 - block.first;
    if (seen < count) count = seen > 0 ? static_cast<int>(seen) : 0;
  }
  if (mask == nullptr) return count;

  read_addend(load_step.addend, row, block.first, count, mask);
  using V = Vec<Real>;
  while (count >= V::kSize &&
         all_of(equal(load<Real, V>(mask + count - V::kSize), -core::infinity<V>()))) {
    count -= V::kSize;
  }
  return count;
}

template <class Real>
void load_line(const core::Scaling& scaling, core::Addend kind, const Real* addend, int count,
               Real* logits) {
  apply(core::Scaler<Real>(scaling), addend != nullptr ? kind : core::Addend::kNone, count, logits,
        [&](int i) SOFTLANE_INLINE_LAMBDA { return load<Real, Quad<Real>>(addend + i); });
}

template <class Real>
void load_panel(const core::LoadStep& load_step, core::Addend kind, const Block& block,
                const Panel<Real>& logits, const Panel<Real>& scratch) {
  const core::Matrix& addend = load_step.addend;
  const int count = static_cast<int>(block.classes * logits.pitch);
  if (addend.data == nullptr) {
    load_line<Real>(load_step.scaling, kind, nullptr, count, logits.data);
    if (load_step.scaling.is_capped()) std::memcpy(scratch.data, logits.data, count * sizeof(Real));
  } else if (kind == core::Addend::kFactor) {
    load_line(load_step.scaling, kind, scratch.data, count, logits.data);
  } else if (!addend.rows.is_uniform() || addend.rows.stride() != 0) {
    addend.dtype == DType::kBool ? read_boolean_panel(addend, block, scratch)
                                 : read_panel(addend, block, scratch);
    load_line(load_step.scaling, kind, scratch.data, count, logits.data);
  } else {
    // All rows have the same addend.
    read_addend(addend, 0, block.first, block.classes, scratch.data);
    const core::Scaler<Real> scaler(load_step.scaling);
    for (int c = 0; c < block.classes; ++c) {
      apply(scaler, kind, logits.rows, logits.data + c * logits.pitch,
            [&](int /*i*/) SOFTLANE_INLINE_LAMBDA { return Quad<Real>(scratch.data[c]); });
    }
  }
  if (load_step.is_causal) hide_future(load_step.positions, block, logits);
}

template <class Real>
void back_through_cap(const core::Scaling& scaling, const Real* logits, int count, Real* gradient) {
  using C = Quad<Real>;
  const core::Scaler<Real> scaler(scaling);
  for (int c = 0; c < count; c += C::kSize) {
    store<Real>(gradient + c,
                scaler.through_cap(load<Real, C>(gradient + c), load<Real, C>(logits + c)));
  }
}

template int read_mask(const core::LoadStep&, std::int64_t, const Block&, float*);
template int read_mask(const core::LoadStep&, std::int64_t, const Block&, double*);
template void read_addend(const core::Matrix&, std::int64_t, std::int64_t, int, float*);
template void load_line(const core::Scaling&, core::Addend, const float*, int, float*);
template void load_panel(const core::LoadStep&, core::Addend, const Block&, const Panel<float>&,
                         const Panel<float>&);
template void read_addend(const core::Matrix&, std::int64_t, std::int64_t, int, double*);
template void load_line(const core::Scaling&, core::Addend, const double*, int, double*);
template void load_panel(const core::LoadStep&, core::Addend, const Block&, const Panel<double>&,
                         const Panel<double>&);
template void back_through_cap(const core::Scaling&, const float*, int, float*);
template void back_through_cap(const core::Scaling&, const double*, int, double*);

}  // namespace softlane::cpu::SOFTLANE_ISA
