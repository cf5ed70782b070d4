// A "cuda:0" for a CPU build of torch: host memory and CPU kernels, under CUDA's rules.
//
// One boxed kernel serves every operator. It checks the rules, reports waits and copies to Python,
// and runs the CPU kernel on aliases of the tensors.
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "graph.h"

using namespace c10;
using at::Tensor;
using Names = std::set<std::string>;

// These give the CPU a value, or make a tensor whose size depends on values.
static const Names WAITING = {"_local_scalar_dense", "_unique", "_unique2", "bincount", "equal",
                              "masked_select", "nonzero", "repeat_interleave", "unique_consecutive",
                              "unique_dim"};
static const Names INDEXING = {"index", "_index_put_impl_"};  // their indices may be on the CPU
static const Names MATMULS = {"addmm", "baddbmm", "bmm", "dot", "mm", "mv"};

// Python's listener. It returns nonzero if the event is forbidden.
using Listener = int (*)(const char* kind, const char* op, long bytes);
static Listener listener;
static bool counting = false;  // launches and allocations are too many to report always
static thread_local Graph* capture = nullptr;

long pool_in_use() { return capture ? capture->pool : NO_POOL; }

void note_allocation(const Block& block, size_t bytes) {
  if (capture) capture->allocated.push_back(block);
  if (counting) listener("allocation", "", bytes);
}

static void note_transfer(const char* kind, const std::string& op, long bytes = 0) {
  TORCH_CHECK(!capture, "CUDA error: operation not permitted when stream is capturing: ", kind,
              " in ", op);
  TORCH_CHECK(!listener(kind, op.c_str(), bytes), "called a synchronizing CUDA operation: ", op);
}

static Tensor with_storage(const Tensor& like, Storage storage, DispatchKey key) {
  auto impl = make_intrusive<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return Tensor(std::move(impl));
}

// A CPU tensor in the same memory, which it does not keep alive.
static Tensor cpu_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  DataPtr data(tensor.storage().mutable_data(), Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data),
                  GetCPUAllocator(), /*resizable=*/true);
  return with_storage(tensor, std::move(storage), DispatchKey::CPU);
}

static Tensor device_copy(const Tensor& tensor, bool with_contents = true) {
  const size_t bytes = tensor.storage().nbytes();
  Storage storage(Storage::use_byte_size_t(), bytes, &Memory::get(), /*resizable=*/true);
  if (with_contents && bytes) memcpy(storage.mutable_data(), tensor.storage().data(), bytes);
  return with_storage(tensor, std::move(storage), DispatchKey::CUDA);
}

// Apply a function to each tensor in an argument or a result.
template <class Function>
static IValue each_tensor(const IValue& value, Function function) {
  if (value.isTensor() && value.toTensor().defined()) return function(value.toTensor());
  if (!value.isList()) return value;
  impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(each_tensor(item, function));
  return mapped;
}

static void check_argument(const std::string& op, const Argument& formal, size_t place,
                           const Tensor& tensor, const Stack& given) {
  const bool is_index = INDEXING.count(op) && place == 1;
  const bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
  if (tensor.is_cuda()) {
    if (is_index && tensor.scalar_type() == kBool) note_transfer("wait", op + " by a mask");
    TORCH_CHECK(!MATMULS.count(op) || tensor.is_floating_point(), op,
                "_cuda not implemented for ", tensor.scalar_type());
    if (capture && tensor.numel()) capture->touch(tensor.const_data_ptr(), is_written);
  } else if (op == "copy_") {
    const std::string manner = given[2].toBool() ? "async " : "";
    const std::string kind = manner + (place == 0 ? "download" : "upload");
    if (tensor.numel()) note_transfer(kind.c_str(), op, tensor.nbytes());
  } else if (is_index) {
    note_transfer("upload", op + " with indices on the CPU", tensor.nbytes());
  } else {
    TORCH_CHECK(tensor.dim() == 0 && !is_written,
                "Expected all tensors to be on the same device, but ", op, " got ", formal.name(),
                " on cpu, with sizes ", tensor.sizes());
  }
}

static Stack cpu_aliases(const Stack& values) {
  Stack aliases;
  for (const IValue& value : values)
    aliases.push_back(value.isDevice() ? IValue(Device(kCPU)) : each_tensor(value, cpu_alias));
  return aliases;
}

// The CPU kernel may have resized an `out=` argument.
static void follow_resize(const IValue& given, const IValue& alias) {
  if (!given.isTensor() || !given.toTensor().defined() || !given.toTensor().is_cuda()) return;
  const Tensor &tensor = given.toTensor(), &resized = alias.toTensor();
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (tensor.storage().data() != resized.storage().data())
    impl->set_storage_keep_dtype(device_copy(resized).storage());
  if (tensor.sizes() != resized.sizes())
    impl->set_sizes_and_strides(resized.sizes(), resized.strides(), resized.storage_offset());
}

static void record(const OperatorHandle& op, Stack arguments, const Stack& results) {
  for (IValue& value : arguments)  // a scalar on the CPU is baked into the graph
    value = each_tensor(value, [](const Tensor& t) { return t.is_cuda() ? t : t.clone(); });
  capture->calls.push_back({op, cpu_aliases(arguments), cpu_aliases(results)});
}

static void run_kernel(const OperatorHandle& op, Stack* stack) {
  const auto& formals = op.schema().arguments();
  const std::string name = op.schema().name().substr(strlen("aten::"));
  const Stack given(stack->end() - formals.size(), stack->end());
  stack->resize(stack->size() - formals.size());

  for (size_t i = 0; i < given.size(); i++) {
    TORCH_CHECK(!given[i].isGenerator(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    each_tensor(given[i], [&](const Tensor& tensor) {
      check_argument(name, formals[i], i, tensor, given);
      return tensor;
    });
  }
  if (WAITING.count(name)) note_transfer("wait", name);
  const bool only_allocates = name == "empty" || name == "empty_strided";
  if (counting && !only_allocates && !capture) listener("launch", name.c_str(), 0);

  const Stack aliases = cpu_aliases(given);
  Stack results = aliases;
  call_on_cpu(op, results);
  for (size_t i = 0; i < given.size(); i++) follow_resize(given[i], aliases[i]);
  for (IValue& result : results)
    result = each_tensor(result, [&](const Tensor& tensor) {
      for (size_t i = 0; i < given.size(); i++)
        if (aliases[i].isTensor() && aliases[i].toTensor().is_same(tensor))
          return given[i].toTensor();
      return device_copy(tensor, !only_allocates);
    });
  if (capture && !only_allocates) record(op, given, results);
  stack->insert(stack->end(), results.begin(), results.end());
}

// For an operator that changes only a tensor's sizes and strides.
static void run_view(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// A CPU build cannot pin memory, so it gets plain memory where it asks for pinned.
static Tensor empty_unpinned(IntArrayRef sizes, std::optional<ScalarType> dtype,
                             std::optional<Layout> layout, std::optional<Device> device,
                             std::optional<bool> /*pinned*/, std::optional<MemoryFormat> format) {
  return at::detail::empty_cpu(sizes, dtype, layout, device, false, format);
}

static void replace_empty() {
  struct : WarningHandler {
    void process(const Warning&) override {}
  } silence;  // torch would warn that a kernel is replaced
  WarningUtils::WarningHandlerGuard guard(&silence);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CPU, __FILE__, __LINE__);
  library->impl("empty.memory_format", TORCH_FN(empty_unpinned));
}

struct OneDevice : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
};

// No exception may cross ctypes, so this returns its message, or null.
template <class Function>
static const char* failure_of(Function function) {
  static thread_local std::string message;
  try {
    function();
    return nullptr;
  } catch (const Error& error) {
    message = error.what_without_backtrace();
    return message.c_str();
  }
}

extern "C" {

void start(Listener python) {
  listener = python;
  impl::DeviceGuardImplRegistrar(kCUDA, new OneDevice);
  SetAllocator(kCUDA, &Memory::get());
  replace_empty();
}

void add_operator(const char* name, bool is_view) {
  static auto* library =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, is_view ? torch::CppFunction::makeFromBoxedFunction<&run_view>()
                              : torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}

long bytes_in_pools() { return Memory::get().in_pools; }

void set_counting(bool on) { counting = on; }

Graph* begin_capture(long pool) { return capture = new Graph{pool}; }

void end_capture() { std::exchange(capture, nullptr)->undo(); }

void touch(const void* address) { capture->touch(address, /*writes=*/true); }

long count_calls(Graph* graph) { return graph->calls.size(); }

const char* check_memory(Graph* graph) {
  return failure_of([&] { graph->check_memory(); });
}

const char* replay(Graph* graph, long start, long stop) {
  return failure_of([&] { graph->replay(start, stop); });
}

void destroy(Graph* graph) { delete graph; }
}
