// The register types of the instruction set being compiled.
//
// The kernels are compiled once per instruction set, each time into the namespace SOFTLANE_ISA and
// with registers of SOFTLANE_ISA_BYTES bytes. Arithmetic and shuffles use the compiler's vector
// types. The header SOFTLANE_ISA_HEADER supplies the rest, in the namespace `simd`:
//
//   kRegisters                     how many vector registers there are
//   kFused                         whether the hardware has a fused multiply-add
//   kTableSize, look_up(table, i)  0, or the floats of a register, and table[i % kTableSize]
//   kCanScale                      whether it has the next two, for floats
//   fraction_of(x), times_power_of_floor(a, x)   x - floor(x), and a 2^floor(x); 0 for x = -inf
//   fused_mul_add(a, b, c)         a * b + c, rounded once
//   maximum(a, b), minimum(a, b)   NaN if b is
//   store_selected(p, mask, x)     packs the lanes that are set, and returns their number; it may
//                                  write a whole register
//   equal, less, at_most, select, zero_where, all_of, tally   on a mask type of its choice
//   widen(halves, Float16 or BFloat16)    half a register of 16-bit numbers as floats
//   narrow(a, b, Float16 or BFloat16)     two registers of floats as one of 16-bit numbers
//   load_first<T>(p, n), store_first<T>(p, bytes, n)   less than a register, and not a byte more
//   load_pieces(p, stride), store_pieces(p, stride, bytes)   16 bytes at each of p + i * stride
//   add_word_products(sums, a, b)  adds to each 32-bit lane both products of its 16-bit integers
//   stream(p, bytes), stream_fence()      an aligned store that bypasses the caches
//
// With SOFTLANE_WITH_PAIRS, a lane may hold two bfloat16 numbers:
//
//   pair_neighbours(a, b)          the floats of a and b laid end to end, rounded, two to a lane
//   pair_lanes(a, b)               in each lane, the rounded floats of that lane of a and of b
//   add_pair_products(a, b, sums)  adds both products of each lane's pairs
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/convert.h"

namespace softlane::cpu::SOFTLANE_ISA::simd {

static_assert(std::endian::native == std::endian::little);

using core::bits_as;
using core::load_unaligned;
using core::store_unaligned;

inline constexpr int kRegisterBytes = SOFTLANE_ISA_BYTES;

using F32 [[gnu::vector_size(kRegisterBytes)]] = float;
using F64 [[gnu::vector_size(kRegisterBytes)]] = double;
using I32 [[gnu::vector_size(kRegisterBytes)]] = std::int32_t;
using U32 [[gnu::vector_size(kRegisterBytes)]] = std::uint32_t;
using U64 [[gnu::vector_size(kRegisterBytes)]] = std::uint64_t;
using Bytes = U64;
using I16 [[gnu::vector_size(kRegisterBytes)]] = std::int16_t;
using U16 [[gnu::vector_size(kRegisterBytes)]] = std::uint16_t;
/// The floats that make a register of doubles.
using HalfF32 [[gnu::vector_size(kRegisterBytes / 2)]] = float;
using Halves [[gnu::vector_size(kRegisterBytes / 2)]] = std::uint16_t;

// An instruction set that has these overloads them. The kernels name them whether it does or not.
template <class T>
T look_up(T, T) = delete;
template <class T>
T fraction_of(T) = delete;
template <class T>
T times_power_of_floor(T, T) = delete;

/// The bits of x, with its bfloat16 rounding (see core::to_bfloat16) in the upper halves. A NaN
/// must not have a payload that the addition can carry out of.
SOFTLANE_INLINE U32 round_to_upper_half(F32 x) { return bits_as<U32>(x) + 0x8000U; }

}  // namespace softlane::cpu::SOFTLANE_ISA::simd
