#include "cpu/kernels/transfer.h"

#include "cpu/kernels/transpose.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

/// Rows and classes that each step by a constant number of bytes.
struct Patch {
  std::byte* data;
  int rows;
  int classes;
  std::ptrdiff_t row_stride;
  std::ptrdiff_t class_stride;
  /// Of the panel.
  std::ptrdiff_t pitch;
  bool streaming;
};

/// Copies between memory that holds elements of type T and scratch, in either direction.
template <class T, class Real, bool kRead>
struct Mover {
  using V = Vec<Real>;
  using C = Quad<Real>;
  static constexpr bool kVectorized = std::is_same_v<ComputeType<T>, Real>;
  static constexpr std::ptrdiff_t kSize = sizeof(T);

  SOFTLANE_INLINE static void element(std::byte* memory, Real* scratch) {
    if constexpr (kRead) {
      *scratch = core::convert<Real>(core::load_unaligned<T>(memory));
    } else {
      core::store_unaligned(memory, core::convert<T>(*scratch));
    }
  }

  /// Scratch may hold values that stem from wider inputs: see simd::round_to_upper_half.
  template <class Vector>
  SOFTLANE_INLINE static Vector without_payload(const Vector& x) {
    if (!std::is_same_v<T, BFloat16>) return x;
    return select(equal(x, x), x, core::not_a_number<Vector>());
  }

  /// Up to a register of adjacent elements.
  SOFTLANE_INLINE static void lanes(std::byte* memory, Real* scratch, int count) {
    auto* const own = reinterpret_cast<std::byte*>(scratch);
    if constexpr (kRead) {
      store_first<Real>(own, load_first<T>(memory, count), count);
    } else {
      store_first<T>(memory, without_payload(load_first<Real>(own, count)), count);
    }
  }

  /// At least a register of them. The last overlaps the one before it, in place of a tail.
  SOFTLANE_INLINE static void vectors(std::byte* memory, int count, Real* scratch,
                                      bool streaming = false) {
    std::ptrdiff_t i = 0;
    for (; i + C::kSize <= count; i += C::kSize) {
      if constexpr (kRead) {
        store<Real>(scratch + i, load<T, C>(memory + i * kSize));
      } else {
        store<T>(memory + i * kSize, without_payload(load<Real, C>(scratch + i)), streaming);
      }
    }
    if (i == count) return;
    const std::ptrdiff_t last = count - V::kSize;
    for (; i < last; i += V::kSize) lanes(memory + i * kSize, scratch + i, V::kSize);
    lanes(memory + last * kSize, scratch + last, V::kSize);
  }

  SOFTLANE_INLINE static void run(std::byte* memory, std::ptrdiff_t stride, int count,
                                  Real* scratch) {
    if constexpr (kVectorized) {
      if (stride == kSize && count >= V::kSize) return vectors(memory, count, scratch);
      if (stride == kSize && count > 1) return lanes(memory, scratch, count);
    }
    std::ptrdiff_t i = 0;
    if (kRead && stride == 0 && count >= V::kSize) {
      element(memory, scratch);
      const V all(*scratch);
      for (; i + V::kSize <= count; i += V::kSize) store<Real>(scratch + i, all);
    } else if constexpr (kVectorized && core::Half<T>) {
      for (; i + C::kSize <= count; i += C::kSize)
        strided(memory + i * stride, stride, scratch + i);
    } else if constexpr (kRead && std::is_same_v<T, float> && !kVectorized) {
      for (; stride == kSize && i + V::kSize <= count; i += V::kSize) {
        const auto floats = core::load_unaligned<simd::HalfF32>(memory + i * kSize);
        const V doubles(__builtin_convertvector(floats, simd::F64));
        store<Real>(scratch + i, doubles);
        // The instruction takes a denormal float for 0, where a double has room for it.
        if (all_of(less(V(0), magnitude(doubles)))) continue;
        for (int k = 0; k < V::kSize; ++k) element(memory + (i + k) * kSize, scratch + i + k);
      }
    }
#pragma GCC unroll 4
    for (; i < count; ++i) element(memory + i * stride, scratch + i);
  }

  /// A Quad of halves that are not adjacent. Moving their bits costs less than converting each.
  SOFTLANE_INLINE static void strided(std::byte* memory, std::ptrdiff_t stride, Real* scratch) {
    T packed[C::kSize];
    if (!kRead) vectors(reinterpret_cast<std::byte*>(packed), C::kSize, scratch);
#pragma GCC unroll 8
    for (int i = 0; i < C::kSize; ++i) {
      if (kRead) packed[i] = core::load_unaligned<T>(memory + i * stride);
      if (!kRead) core::store_unaligned(memory + i * stride, packed[i]);
    }
    if (kRead) vectors(reinterpret_cast<std::byte*>(packed), C::kSize, scratch);
  }

  /// The rows are adjacent in memory, so each class is a run.
  static void interleaved(const Patch patch, Real* panel) {
    const auto address = reinterpret_cast<std::intptr_t>(patch.data);
    const bool streaming = patch.streaming && (address | patch.class_stride) % 64 == 0;
    const auto for_each_class = [&](auto&& f) SOFTLANE_INLINE_LAMBDA {
      std::byte* memory = patch.data;
      for (int c = 0; c < patch.classes; ++c, memory += patch.class_stride) {
        f(memory, panel + c * patch.pitch);
      }
    };
    if (patch.rows < V::kSize) {
      for_each_class([&](std::byte* memory, Real* scratch) SOFTLANE_INLINE_LAMBDA {
        lanes(memory, scratch, patch.rows);
        prefetch<1>(memory, tuning::kPrefetchBytes);
      });
    } else if (patch.rows == V::kSize) {
      for_each_class([&](std::byte* memory, Real* scratch)
                         SOFTLANE_INLINE_LAMBDA { lanes(memory, scratch, V::kSize); });
    } else {
      for_each_class([&](std::byte* memory, Real* scratch) SOFTLANE_INLINE_LAMBDA {
        for (std::ptrdiff_t i = 0; kRead && i < patch.rows * kSize; i += 128) {
          prefetch<128>(memory, tuning::kPrefetchClasses * patch.class_stride + i);
        }
        vectors(memory, patch.rows, scratch, streaming);
      });
    }
  }

  /// Whole registers of rows whose classes are adjacent, and at least a piece of them.
  static void transposed(const Patch patch, Real* panel) {
    constexpr int kSide = kPiece<Real>;
    for (int next = 0; next < patch.classes; next += kSide) {
      // The last square overlaps the one before it, in place of a tail.
      const std::ptrdiff_t c = next + kSide <= patch.classes ? next : patch.classes - kSide;
      std::byte* memory = patch.data + c * kSize;
      Real* scratch = panel + c * patch.pitch;
      for (const Real* const end = scratch + patch.rows; scratch < end; scratch += V::kSize) {
        V square[kSide];
        if (kRead) load_transposed(memory, patch.row_stride, square);
#pragma GCC unroll 4
        for (int i = 0; i < kSide; ++i) {
          if (kRead) store<Real>(scratch + i * patch.pitch, square[i]);
          if (!kRead) square[i] = load<Real, V>(scratch + i * patch.pitch);
        }
        if (!kRead) store_transposed(memory, patch.row_stride, square);
        memory += V::kSize * patch.row_stride;
      }
    }
  }

  /// Half types with adjacent classes are converted along the rows and transposed as floats.
  static void converted(const Patch patch, Real* panel) {
    constexpr int kStrip = 64;
    Real strip[C::kSize * kStrip];
    for (int row = 0; row < patch.rows; row += C::kSize) {
      const int rows = patch.rows - row < C::kSize ? patch.rows - row : C::kSize;
      for (int c = 0; c < patch.classes; c += kStrip) {
        const int width = patch.classes - c < kStrip ? patch.classes - c : kStrip;
        const Patch floats{reinterpret_cast<std::byte*>(strip),
                           rows,
                           width,
                           width * std::ptrdiff_t{sizeof(Real)},
                           sizeof(Real),
                           patch.pitch,
                           false};
        Real* const part = panel + c * patch.pitch + row;
        if (!kRead) Mover<Real, Real, kRead>::move(floats, part);
        std::byte* const memory = patch.data + row * patch.row_stride + c * kSize;
        if (patch.row_stride == width * kSize) {
          run(memory, kSize, rows * width, strip);
        } else {
          for (std::ptrdiff_t i = 0; i < rows; ++i) {
            run(memory + i * patch.row_stride, kSize, width, strip + i * width);
          }
        }
        if (kRead) Mover<Real, Real, kRead>::move(floats, part);
      }
    }
  }

  static void move(const Patch patch, Real* panel) {
    int row = 0;
    if constexpr (kVectorized) {
      if (patch.row_stride == kSize && patch.rows > 1) return interleaved(patch, panel);
      if constexpr (core::Half<T>) {
        // Padded rows of a few classes go faster a class at a time.
        const bool has_long_runs =
            patch.classes >= 2 * kPiece<Real> || patch.row_stride == patch.classes * kSize;
        if (patch.class_stride == kSize && has_long_runs) return converted(patch, panel);
      } else if (patch.class_stride == kSize && patch.classes >= kPiece<Real>) {
        Patch whole = patch;
        row = whole.rows &= -V::kSize;
        if (row > 0) transposed(whole, panel);
      }
    }
    for (int c = 0; row < patch.rows && c < patch.classes; ++c) {
      for (int i = 0; kRead && patch.row_stride == kSize && i < patch.rows * kSize; i += 128) {
        prefetch<128>(patch.data, (c + tuning::kPrefetchClasses) * patch.class_stride + i);
      }
      run(patch.data + c * patch.class_stride + row * patch.row_stride, patch.row_stride,
          patch.rows - row, panel + c * patch.pitch + row);
    }
  }
};

template <bool kRead, class Real>
void move_line(std::byte* data, DType dtype, const core::Axis& axis, std::int64_t first, int count,
               Real* line) {
  core::with_floating(dtype, [&]<class T>(std::type_identity<T>) {
    axis.for_each_run(first, count, [&](int position, int length, std::int64_t offset) {
      Mover<T, Real, kRead>::run(data + offset, axis.stride(), length, line + position);
    });
  });
}

template <bool kRead, class Real>
void move_panel(const core::Matrix& matrix, const Block& block, const Panel<Real>& panel,
                bool streaming) {
  const auto move = core::with_floating(
      matrix.dtype, []<class T>(std::type_identity<T>) { return &Mover<T, Real, kRead>::move; });
  matrix.rows.for_each_run(
      panel.first_row, panel.rows, [&](int row, int rows, std::int64_t row_offset) {
        matrix.classes.for_each_run(
            block.first, block.classes, [&](int c, int classes, std::int64_t class_offset) {
              move({matrix.data + row_offset + class_offset, rows, classes, matrix.rows.stride(),
                    matrix.classes.stride(), panel.pitch, streaming},
                   panel.data + c * panel.pitch + row);
            });
      });
}

}  // namespace

template <class Real>
void read_line(std::byte* data, DType dtype, const core::Axis& axis, std::int64_t first, int count,
               Real* line) {
  move_line<true>(data, dtype, axis, first, count, line);
}

template <class Real>
void write_line(std::byte* data, DType dtype, const core::Axis& axis, std::int64_t first, int count,
                Real* line) {
  move_line<false>(data, dtype, axis, first, count, line);
}

template <class Real>
void read_panel(const core::Matrix& matrix, const Block& block, const Panel<Real>& panel) {
  move_panel<true>(matrix, block, panel, false);
}

template <class Real>
void write_panel(const core::Matrix& matrix, const Block& block, const Panel<Real>& panel,
                 bool streaming) {
  move_panel<false>(matrix, block, panel, streaming);
}

template void read_line(std::byte*, DType, const core::Axis&, std::int64_t, int, float*);
template void read_line(std::byte*, DType, const core::Axis&, std::int64_t, int, double*);
template void write_line(std::byte*, DType, const core::Axis&, std::int64_t, int, float*);
template void write_line(std::byte*, DType, const core::Axis&, std::int64_t, int, double*);
template void read_panel(const core::Matrix&, const Block&, const Panel<float>&);
template void read_panel(const core::Matrix&, const Block&, const Panel<double>&);
template void write_panel(const core::Matrix&, const Block&, const Panel<float>&, bool);
template void write_panel(const core::Matrix&, const Block&, const Panel<double>&, bool);

}  // namespace softlane::cpu::SOFTLANE_ISA
