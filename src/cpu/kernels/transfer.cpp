#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

/// The elements in 16 bytes, within which shuffles are cheap on every instruction set.
template <class Real>
constexpr int kPiece = 16 / sizeof(Real);

/// Interleaves the lower or the upper halves of each piece of a and b.
template <bool kUpper, class Real>
SOFTLANE_INLINE Vec<Real> zip(const Vec<Real>& a, const Vec<Real>& b) {
  constexpr auto kPick = [](int i) {
    const int within = i % kPiece<Real>;
    return (i - within) + within / 2 + (kUpper ? kPiece<Real> / 2 : 0) + i % 2 * kLanes<Real>;
  };
  return shuffle<kPick>(a, b);
}

/// Transposes the square that the vectors' pieces form, for each piece.
template <class Real>
SOFTLANE_INLINE void transpose_pieces(Vec<Real> (&v)[kPiece<Real>]) {
  constexpr int kHalf = kPiece<Real> / 2;
#pragma GCC unroll 2
  for (int round = 0; round < kHalf; ++round) {
    Vec<Real> next[kPiece<Real>];
#pragma GCC unroll 2
    for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = zip<false>(v[i], v[i + kHalf]);
      next[2 * i + 1] = zip<true>(v[i], v[i + kHalf]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kPiece<Real>; ++i) v[i] = next[i];
  }
}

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
  using C = Chunk<Real>;
  static constexpr bool kVectorized = std::is_same_v<ComputeType<T>, Real>;
  static constexpr std::ptrdiff_t kSize = sizeof(T);

  SOFTLANE_INLINE static void element(std::byte* memory, Real* scratch) {
    if constexpr (kRead) {
      *scratch = core::convert<Real>(core::load_unaligned<T>(memory));
    } else {
      core::store_unaligned(memory, core::convert<T>(*scratch));
    }
  }

  template <class Vector>
  SOFTLANE_INLINE static void vector(std::byte* memory, Real* scratch, bool streaming = false) {
    if constexpr (kRead) {
      store<Real>(scratch, load<T, Vector>(memory));
    } else {
      auto x = load<Real, Vector>(scratch);
      // These values may stem from wider inputs: see simd::round_to_upper_half.
      if (std::is_same_v<T, BFloat16>) x = select(equal(x, x), x, core::not_a_number<Vector>());
      if constexpr (Vector::kRegisters == 1) {
        store_first<T>(memory, x, V::kSize);
      } else {
        store<T>(memory, x, streaming);
      }
    }
  }

  SOFTLANE_INLINE static void run(std::byte* memory, std::ptrdiff_t stride, int count,
                                  Real* scratch, bool streaming = false) {
    std::ptrdiff_t i = 0;
    if constexpr (kVectorized) {
      if (stride == kSize) {
        for (; i + C::kSize <= count; i += C::kSize)
          vector<C>(memory + i * kSize, scratch + i, streaming);
        for (; i + V::kSize <= count; i += V::kSize) vector<V>(memory + i * kSize, scratch + i);
      }
    }
    for (; i < count; ++i) element(memory + i * stride, scratch + i);
  }

  /// The rows are adjacent in memory, so each class is a run.
  static void interleaved(const Patch patch, Real* panel) {
    const auto address = reinterpret_cast<std::intptr_t>(patch.data);
    const bool streaming = patch.streaming && (address | patch.class_stride) % 64 == 0;
    for (int c = 0; c < patch.classes; ++c) {
      run(patch.data + c * patch.class_stride, kSize, patch.rows, panel + c * patch.pitch,
          streaming);
    }
  }

  /// One register of rows whose classes are adjacent, and at least a piece of them.
  static void transposed(const Patch patch, Real* panel) {
    constexpr int kSide = kPiece<Real>;
    for (int next = 0; next < patch.classes; next += kSide) {
      // The last square overlaps the one before it, in place of a tail.
      const std::ptrdiff_t c = next + kSide <= patch.classes ? next : patch.classes - kSide;
      const auto row = [&](int i) SOFTLANE_INLINE_LAMBDA {
        return patch.data + i * patch.row_stride + c * kSize;
      };
      V square[kSide];
#pragma GCC unroll 4
      for (int i = 0; i < kSide; ++i) {
        square[i] = kRead ? core::bits_as<V>(simd::load_pieces(row(i), kSide * patch.row_stride))
                          : load<Real, V>(panel + (c + i) * patch.pitch);
      }
      transpose_pieces(square);
#pragma GCC unroll 4
      for (int i = 0; i < kSide; ++i) {
        if constexpr (kRead) {
          store<Real>(panel + (c + i) * patch.pitch, square[i]);
        } else {
          simd::store_pieces(row(i), kSide * patch.row_stride,
                             core::bits_as<simd::Bytes>(square[i]));
        }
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
      if (patch.row_stride == kSize && patch.rows >= V::kSize) return interleaved(patch, panel);
      if constexpr (core::Half<T>) {
        if (patch.class_stride == kSize) return converted(patch, panel);
      } else if (patch.class_stride == kSize && patch.classes >= kPiece<Real>) {
        for (; row + V::kSize <= patch.rows; row += V::kSize) {
          Patch rows = patch;
          rows.data += row * patch.row_stride;
          transposed(rows, panel + row);
        }
      }
    }
    for (int c = 0; row < patch.rows && c < patch.classes; ++c) {
      std::byte* const memory = patch.data + c * patch.class_stride;
#pragma GCC unroll 4
      for (int i = row; i < patch.rows; ++i) {
        element(memory + i * patch.row_stride, panel + c * patch.pitch + i);
      }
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
