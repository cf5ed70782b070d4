// The stand-in's device memory: host memory that is handed out as torch's CUDA allocator does it.
//
// Fresh memory is dirty, and a freed block is given to the next request of its size. A block that
// is allocated during a capture belongs to that graph's pool, and only captures reuse it.
#pragma once
#include <c10/core/Allocator.h>

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

inline const c10::Device GPU(c10::kCUDA, 0);
constexpr long NO_POOL = 0;
constexpr int DIRT = 0xff;  // a NaN in every floating type, and -1 in every signed one

struct Block {
  char* start;
  size_t size;
  long pool;
  bool in_use;
};

// Both are defined in device.cpp.
long pool_in_use();
void note_allocation(const Block& block, size_t bytes);

class Memory : public c10::Allocator {
 public:
  static Memory& get() {
    static auto* memory = new Memory;  // never destroyed: tensors outlive static objects
    return *memory;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, GPU};
    const Block block = take((bytes + GRAIN - 1) / GRAIN * GRAIN, pool_in_use());
    memset(block.start, DIRT, block.size);
    note_allocation(block, bytes);
    return {block.start, block.start, [](void* start) { get().release((char*)start); }, GPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // The block that holds an address. Its start is null if there is none.
  Block find(const void* address) {
    std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound((char*)address);
    if (after == blocks_.begin()) return {};
    const Block& block = std::prev(after)->second;
    return (char*)address < block.start + block.size ? block : Block{};
  }

  size_t in_pools = 0;  // bytes

 private:
  static constexpr size_t GRAIN = 512, MOST_CACHED = 256 << 20;

  Block take(size_t size, long pool) {
    std::lock_guard lock(mutex_);
    auto& spare = spare_[{pool, size}];
    char* start;
    if (spare.empty()) {
      start = (char*)aligned_alloc(GRAIN, size);
      if (pool != NO_POOL) in_pools += size;
    } else {
      start = spare.back();
      spare.pop_back();
      if (pool == NO_POOL) cached_ -= size;
    }
    return blocks_[start] = {start, size, pool, true};
  }

  void release(char* start) {
    std::lock_guard lock(mutex_);
    Block& block = blocks_.at(start);
    if (block.pool == NO_POOL && cached_ + block.size > MOST_CACHED) {
      blocks_.erase(start);
      free(start);
      return;
    }
    if (block.pool == NO_POOL) cached_ += block.size;
    block.in_use = false;
    spare_[{block.pool, block.size}].push_back(start);
  }

  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  std::map<std::pair<long, size_t>, std::vector<char*>> spare_;  // by pool and size
  size_t cached_ = 0;
};
