// As much of torch's stable interface as the kernels use, so that `operators.cpp` builds unchanged
// into a program for a processor that has no torch here. The program serves calls of the operators
// on its standard input and output, and `__init__.py` makes them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

namespace torch::headeronly {
enum class ScalarType { Byte, Char, Bool, Short, Half, BFloat16, Int, Float, Long, Double, UInt16 };
}

namespace stand_in {

using Type = torch::headeronly::ScalarType;
constexpr size_t kElementSizes[] = {1, 1, 1, 2, 2, 2, 4, 4, 8, 8, 2};

// A tensor, which is always dense.
struct Array {
  Type type;
  std::vector<int64_t> sizes, strides;
  std::vector<char> bytes;

  Array(Type type, const std::vector<int64_t>& sizes) : type(type), sizes(sizes), strides(sizes) {
    int64_t count = 1;
    for (size_t d = sizes.size(); d--; count *= sizes[d]) strides[d] = count;
    bytes.assign(count * kElementSizes[int(type)], -1);  // NaN, which shows what is not written
  }
};

}  // namespace stand_in

using AtenTensorHandle = stand_in::Array*;
using StringHandle = std::string*;

namespace torch::stable {

struct Tensor {
  std::shared_ptr<stand_in::Array> array;

  explicit Tensor(AtenTensorHandle handle) : array(handle) {}
  stand_in::Type scalar_type() const { return array->type; }
  size_t element_size() const { return stand_in::kElementSizes[int(array->type)]; }
  int64_t numel() const { return array->bytes.size() / element_size(); }
  int64_t dim() const { return array->sizes.size(); }
  const std::vector<int64_t>& sizes() const { return array->sizes; }
  const std::vector<int64_t>& strides() const { return array->strides; }
  int64_t size(int64_t d) const { return sizes().at(d < 0 ? d + dim() : d); }
  int64_t stride(int64_t d) const { return strides().at(d < 0 ? d + dim() : d); }
  bool is_contiguous() const { return true; }
  const void* const_data_ptr() const { return array->bytes.data(); }
  void* mutable_data_ptr() const { return array->bytes.data(); }
};

inline Tensor contiguous(const Tensor& x) { return x; }

// Cuts the range as three threads would, and takes the pieces in turn.
template <class Work>
void parallel_for(int64_t first, int64_t end, int64_t grain, const Work& work) {
  const int64_t piece = std::max({(end - first + 2) / 3, grain, int64_t(1)});
  for (; first < end; first += piece) work(first, std::min(first + piece, end));
}

}  // namespace torch::stable

inline int32_t aoti_torch_dtype_uint8() { return int32_t(stand_in::Type::Byte); }
inline int32_t aoti_torch_dtype_float32() { return int32_t(stand_in::Type::Float); }
inline int32_t aoti_torch_dtype_int64() { return int32_t(stand_in::Type::Long); }
inline int32_t aoti_torch_device_type_cpu() { return 0; }
inline void aoti_torch_empty_strided(
    int64_t dims, const int64_t* sizes, const int64_t*, int32_t type, int32_t, int32_t,
    AtenTensorHandle* result) {
  *result = new stand_in::Array(stand_in::Type(type), {sizes, sizes + dims});
}

inline void torch_string_length(StringHandle text, size_t* length) { *length = text->size(); }
inline void torch_string_c_str(StringHandle text, const char** data) { *data = text->c_str(); }
inline void torch_delete_string(StringHandle text) { delete text; }

namespace stand_in {

using torch::stable::Tensor;

// --- Values in the pipe. A count comes before a list, a string, and an optional value. ---

template <class T>
using Tag = std::type_identity<T>;

inline void read_bytes(void* to, size_t count) {
  if (count && std::fread(to, count, 1, stdin) != 1) std::exit(0);  // the tests have ended
}

template <class T>
  requires std::is_arithmetic_v<T>
T read(Tag<T>) {
  std::conditional_t<std::is_floating_point_v<T>, double, int64_t> number;
  read_bytes(&number, sizeof number);
  return number;
}

inline int64_t read_integer() { return read(Tag<int64_t>{}); }

inline std::string read(Tag<std::string>) {
  std::string text(read_integer(), ' ');
  read_bytes(text.data(), text.size());
  return text;
}

inline StringHandle read(Tag<StringHandle>) { return new std::string(read(Tag<std::string>{})); }

inline Tensor read(Tag<Tensor>) {
  const Type type = Type(read_integer());
  std::vector<int64_t> sizes(read_integer());
  std::generate(sizes.begin(), sizes.end(), read_integer);
  const Tensor x(new Array(type, sizes));
  read_bytes(x.array->bytes.data(), x.array->bytes.size());
  return x;
}

template <class T>
std::vector<T> read(Tag<std::vector<T>>) {
  std::vector<T> list;
  for (int64_t left = read_integer(); left; left--) list.push_back(read(Tag<T>{}));
  return list;
}

template <class T>
std::optional<T> read(Tag<std::optional<T>>) {
  return read_integer() ? std::optional(read(Tag<T>{})) : std::nullopt;
}

inline void write(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

inline void write(const Tensor& x) {
  write(int64_t(x.scalar_type()));
  write(x.dim());
  for (const int64_t size : x.sizes()) write(size);
  std::fwrite(x.const_data_ptr(), 1, x.array->bytes.size(), stdout);
}

template <class... T>
void write(const std::tuple<T...>& results) {
  std::apply([](const auto&... each) { (write(each), ...); }, results);
}

// --- Calls. The answer is an error's text, which is empty if the results follow. ---

// An operator without results writes its operands, so it answers with those that are tensors.
template <class Result, class... Operands>
void serve(Result (*function)(Operands...)) {
  const std::tuple<Operands...> operands{read(Tag<Operands>{})...};
  if constexpr (std::is_void_v<Result>) {
    std::apply(function, operands);
    write(0);
    const auto write_tensor = []<class T>(const T& x) {
      if constexpr (std::is_same_v<T, Tensor>) write(x);
    };
    std::apply([&](const auto&... each) { (write_tensor(each), ...); }, operands);
  } else {
    const Result result = std::apply(function, operands);
    write(0);
    write(result);
  }
}

struct Library {
  std::map<std::string, std::function<void()>> operators;
  void impl(const char* name, std::function<void()> call) { operators[name] = call; }

  [[noreturn]] void serve_calls() const {
    for (;; std::fflush(stdout)) {
      try {
        operators.at(read(Tag<std::string>{}))();
      } catch (const std::exception& error) {
        write(std::string(error.what()).size());
        std::fputs(error.what(), stdout);
      }
    }
  }
};

}  // namespace stand_in

#define STD_TORCH_CHECK(holds, message) ((holds) ? void() : throw std::runtime_error(message))
#define TORCH_ERROR_CODE_CHECK(call) call
#define TORCH_BOX(function) [] { stand_in::serve(function); }
#define STABLE_TORCH_LIBRARY_IMPL(name, key, library) void add_operators(stand_in::Library& library)

namespace sh {
void add_operators(stand_in::Library& library);
}

int main() {
  stand_in::Library library;
  sh::add_operators(library);
  library.serve_calls();
}
