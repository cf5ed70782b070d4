// A CUDA graph: the same kernels again, on the same addresses, with the same scalars.
//
// A real capture runs nothing. Ours must run the kernels to learn their results' shapes, so it
// undoes their writes when it ends. Like a real graph, it keeps no tensor alive.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "memory.h"

// Run an operator's CPU kernel, with none of the layers that have already seen the call.
inline void call_on_cpu(const c10::OperatorHandle& op, c10::Stack& stack) {
  using namespace c10;
  constexpr DispatchKeySet vmap(
      {DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode});
  impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView |
                                      autocast_dispatch_keyset | python_ks | vmap);
  const std::string& name = op.schema().name();
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && stack[2].toBool()) {
    stack[0] = stack[0].toTensor().to(kFloat);  // only CUDA's kernel widens half to float itself
    stack[2] = false;
  }
  op.callBoxed(&stack);
}

struct Graph {
  struct Call {
    c10::OperatorHandle op;
    c10::Stack arguments, results;  // CPU tensors that alias device memory, and do not own it
  };

  long pool;
  std::vector<Call> calls;
  std::set<const void*> addresses;
  std::map<char*, std::vector<char>> before;  // the blocks that were written, as they had been
  std::vector<Block> allocated;

  void touch(const void* address, bool writes) {
    const Block block = Memory::get().find(address);
    if (!block.start) return;
    addresses.insert(address);
    if (writes && block.pool != pool)
      before.try_emplace(block.start, block.start, block.start + block.size);
  }

  void undo() {
    for (auto& [start, bytes] : before)
      if (Memory::get().find(start).in_use) memcpy(start, bytes.data(), bytes.size());
    for (const Block& block : allocated) memset(block.start, DIRT, block.size);
    before.clear();
  }

  void check_memory() const {
    for (const void* address : addresses) {
      const Block block = Memory::get().find(address);
      TORCH_CHECK(block.in_use || (block.start && block.pool == pool),
                  "CUDA error: a graph is replayed on memory that has been freed");
    }
  }

  void replay(size_t start, size_t stop) const {
    for (size_t i = start; i < stop; i++) {
      c10::Stack made = calls[i].arguments;
      call_on_cpu(calls[i].op, made);
      for (size_t j = 0; j < made.size(); j++) store(made[j], calls[i].results[j]);
    }
  }

 private:
  static void store(const c10::IValue& made, const c10::IValue& place) {
    if (made.isList()) {
      for (size_t i = 0; i < made.toListRef().size(); i++)
        store(made.toListRef()[i], place.toListRef()[i]);
    } else if (made.isTensor() && made.toTensor().defined()) {
      if (made.toTensor().data_ptr() != place.toTensor().data_ptr())
        place.toTensor().copy_(made.toTensor());
    }
  }
};
