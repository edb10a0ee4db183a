// Gives PyTorch's large results memory from softlane's cache, whose pages need not be faulted in.
//
// A tensor that PyTorch builds around foreign memory can never be resized, and its C interface has
// no way to pass an allocator. So PyTorch makes an ordinary tensor, and its storage then gets
// another pointer and another deleter, as the storage's own set_data_ptr() would give it. Where
// those lie is found on a sample. If that is not as expected, results keep PyTorch's memory.
#include <algorithm>
#include <optional>

#include "cpu/block_cache.h"
#include "torch_abi.h"

namespace softlane::python::torch {
namespace {

using Deleter = void (*)(void*);
/// An object of PyTorch's, as its words.
using Words = void**;

/// Both objects are longer, and have what is looked for near their start.
constexpr int kSearchedWords = 8;
/// The block's owner is noted in front of the data. This keeps the data aligned to a cache line.
constexpr std::size_t kHeaderBytes = 64;

/// The words of a c10::TensorImpl that points to its storage, and of that storage's DataPtr.
struct Places {
  std::ptrdiff_t storage;
  std::ptrdiff_t data;
  /// What the deleter is called with. It must equal the data, or a lazy clone is refused.
  std::ptrdiff_t context;
  std::ptrdiff_t deleter;
  /// That of PyTorch's allocator.
  void* usual_deleter;
};

std::optional<Places> places;

cpu::ResultBlock*& owner_of(void* data) {
  return *reinterpret_cast<cpu::ResultBlock**>(static_cast<std::byte*>(data) - kHeaderBytes);
}

}  // namespace

bool find_storage_layout(void* tensor, void* storage, void* data) {
  const auto find = [](void* object, const void* value) {
    auto* const words = static_cast<Words>(object);
    return std::find(words, words + kSearchedWords, value) - words;
  };
  const std::ptrdiff_t in_tensor = find(tensor, storage);
  const std::ptrdiff_t first = find(storage, data);
  if (in_tensor == kSearchedWords || first + 2 >= kSearchedWords) return false;
  // The data is followed by a unique_ptr, whose two words the standard libraries order differently.
  auto* const words = static_cast<Words>(storage);
  if ((words[first + 1] == data) == (words[first + 2] == data)) return false;
  const std::ptrdiff_t context = first + (words[first + 1] == data ? 1 : 2);
  const std::ptrdiff_t deleter = first + (words[first + 1] == data ? 2 : 1);
  places = {in_tensor, first, context, deleter, words[deleter]};
  return true;
}

void move_to_cache(void* tensor, const View& view, const void* input) {
  const std::size_t bytes = view.numel() * size_of(view.dtype());
  if (!places || bytes < kCachedResultBytes || view.device().type != DeviceType::kCpu) return;
  auto* const words = static_cast<Words>(static_cast<Words>(tensor)[places->storage]);
  if (words[places->data] != view.data() || words[places->context] != view.data() ||
      words[places->deleter] != places->usual_deleter) {
    return;
  }
  auto* const block = new cpu::ResultBlock("softlane.torch", bytes + kHeaderBytes, input);
  void* const data = static_cast<std::byte*>(block->data()) + kHeaderBytes;
  owner_of(data) = block;
  reinterpret_cast<Deleter>(places->usual_deleter)(words[places->context]);
  const Deleter release = [](void* own) { delete owner_of(own); };
  words[places->data] = words[places->context] = data;
  words[places->deleter] = reinterpret_cast<void*>(release);
}

}  // namespace softlane::python::torch
