// The kernels of sampling and distillation for one element type. This file is compiled once for
// each.
#include "cuda/kernel.h"
#include "cuda/kernels/distillation.h"
#include "cuda/kernels/selection.h"
#include "cuda/lean.h"

namespace softlane::cuda {
namespace {

using T = SOFTLANE_ELEMENT;

template <class K, class Constants, bool kHasLean>
Kernel lean_if_possible(typename K::Arguments& a) {
  if constexpr (kHasLean) {
    if (is_lean<Constants>(a)) return device::entry_with_constants<K, Constants>();
  }
  return device::entry<K>();
}

Kernel distill(DistillationArguments& a) {
  if (a.settings.beta != 0) return device::entry<Distill<T, false>>();
  if (a.has_output)
    return lean_if_possible<Distill<T, true>, LeanDistillation<true>, core::Half<T>>(a);
  return lean_if_possible<Distill<T, true>, LeanDistillation<false>, core::Half<T>>(a);
}

}  // namespace

template <>
HeldRowKernels held_row_kernels<T>() {
  return {lean_if_possible<Select<T>, LeanSample, !std::is_same_v<T, double>>, distill};
}

}  // namespace softlane::cuda
