// Uninitialised working memory.
//
// Mapping and zeroing an instance's arrays takes the operating system longer than the solver takes to use
// them, so large blocks are pooled for later calls, up to kMaxPooledBytes per process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace agriseg {

inline constexpr size_t kMaxPooledBytes = size_t{256} << 20;

// Aligned to a cache line. Blocks may be constructed and destroyed on any thread.
class MemoryBlock {
 public:
  explicit MemoryBlock(size_t bytes);
  ~MemoryBlock();
  MemoryBlock(const MemoryBlock&) = delete;
  MemoryBlock& operator=(const MemoryBlock&) = delete;

 protected:
  void* data_;
  size_t bytes_;
};

template <class T>
class ScratchArray : MemoryBlock {
 public:
  static_assert(std::is_trivial_v<T>);
  explicit ScratchArray(size_t count) : ScratchArray(0, count) {}

  // Valid indices are [begin, end).
  ScratchArray(size_t begin, size_t end)
      : MemoryBlock((end - begin) * sizeof(T)), origin_(AddOffset(data_, -begin)) {}

  T* data() const { return static_cast<T*>(data_); }
  T& operator[](size_t index) const { return *AddOffset(origin_, index); }

 private:
  // Uses integer arithmetic, because the origin may lie outside the block.
  static T* AddOffset(void* base, size_t count) {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(base) + count * sizeof(T));
  }

  void* origin_;  // The address of index 0.
};

}  // namespace agriseg
