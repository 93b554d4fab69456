#include "custom_ops/scratch.h"

#include <sys/mman.h>

#include <array>
#include <cstdint>
#include <mutex>
#include <new>

namespace agriseg {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr size_t kHugePage = size_t{2} << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMinPooledBytes = SIZE_MAX;  // The sanitizer guards only blocks from the heap.
#else
constexpr size_t kMinPooledBytes = size_t{128} << 10;
#endif

struct Allocation {
  void* data;
  size_t bytes;
};

// The pool of free allocations, oldest first.
std::mutex mutex;
std::array<Allocation, 256> pool;
size_t pool_size = 0, pooled_bytes = 0;

Allocation RemoveFromPool(size_t index) {
  const Allocation allocation = pool[index];
  for (--pool_size; index < pool_size; ++index) pool[index] = pool[index + 1];
  pooled_bytes -= allocation.bytes;
  return allocation;
}

// Returns the most recent best fit that is at most twice as large as `bytes`, or a null allocation.
Allocation AcquireFromPool(size_t bytes) {
  std::lock_guard lock(mutex);
  size_t best = pool_size, limit = 2 * bytes;
  for (size_t i = 0; i < pool_size; ++i) {
    if (bytes <= pool[i].bytes && pool[i].bytes <= limit) best = i, limit = pool[i].bytes;
  }
  return best < pool_size ? RemoveFromPool(best) : Allocation{nullptr, 0};
}

void ReleaseToPool(Allocation allocation) {
  if (allocation.bytes > kMaxPooledBytes) {
    munmap(allocation.data, allocation.bytes);
    return;
  }
  std::lock_guard lock(mutex);
  while (pool_size == pool.size() || pooled_bytes + allocation.bytes > kMaxPooledBytes) {
    const Allocation oldest = RemoveFromPool(0);
    munmap(oldest.data, oldest.bytes);
  }
  pool[pool_size++] = allocation;
  pooled_bytes += allocation.bytes;
}

Allocation MapMemory(size_t bytes) {
  if (bytes > kHugePage / 2) bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);  // Advisory: a failure affects only speed.
#endif
  return {data, bytes};
}

}  // namespace

MemoryBlock::MemoryBlock(size_t bytes) : bytes_(bytes) {
  if (bytes < kMinPooledBytes) {
    data_ = operator new(bytes, kCacheLine);
    return;
  }
  Allocation allocation = AcquireFromPool(bytes);
  if (!allocation.data) allocation = MapMemory(bytes);
  data_ = allocation.data, bytes_ = allocation.bytes;
}

MemoryBlock::~MemoryBlock() {
  if (bytes_ < kMinPooledBytes) {
    operator delete(data_, kCacheLine);
  } else {
    ReleaseToPool({data_, bytes_});
  }
}

}  // namespace agriseg
