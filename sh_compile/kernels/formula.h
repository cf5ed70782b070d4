// Reads a score formula (`ops/formula.py`) into a list of instructions, with the types that torch
// gives its values. `score_function.h` runs them.
//
//     sub(score, mul(table(0, head), float(sub(query, key))))
//
// The text may come from a damaged file, so whatever is not understood raises an exception.
#pragma once

#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace sh {

struct Table {
  enum Type { kFloat32, kFloat16, kBfloat16, kInt64, kBool } type;
  const void* data;
  std::vector<int64_t> sizes;
};

enum class Op {
  kScore, kQuery, kKey, kHead, kNumber,
  kToFloat, kToInteger, kRoundToFloat16, kRoundToBfloat16,
  kAdd, kSub, kMul, kMinimum, kMaximum, kEqual, kLess, kLessOrEqual, kWhere,  // of either type
  kDiv, kTanh,                                                                // of floats
  kFloorDivide, kRemainder, kAnd, kOr, kXor,                                  // of integers
  kInside,  // (index, size): the index as a table reads it, wrapped and clamped
  kLookUp,  // (where a row of the table starts, index in that row)
};

// Its operands and its result are float32 if `is_float`, or else int64; but a conversion's operand
// has the other type, and those of `kLookUp` are integers. A truth is 0 or 1, in either type.
struct Instruction {
  Op op;
  bool is_float;
  int operands[3] = {};  // the numbers of earlier instructions
  bool by_query = false, by_slot = false;  // what the result varies with
  bool is_truth = false;
  float real = 0;       // of a `kNumber`
  int64_t integer = 0;  // of a `kNumber`, or the table of a `kLookUp`
};

class Formula {
 public:
  Formula(std::string_view text, std::vector<Table> given) : tables(std::move(given)), rest(text) {
    result = as_float(expression(0));
    require(rest.empty());
  }

  const std::vector<Table> tables;
  std::vector<Instruction> instructions;
  int result;

 private:
  using Operands = std::vector<int>;
  static constexpr int kDeepest = 200;

  static void require(bool holds) {
    if (!holds) throw std::runtime_error("the attention kernel cannot compute this score formula");
  }

  // --- The text ---

  bool skip(std::string_view word) {
    const bool is_next = rest.starts_with(word);
    if (is_next) rest.remove_prefix(word.size());
    return is_next;
  }

  int expression(int depth) {
    require(depth < kDeepest);
    const std::string_view word = rest.substr(0, rest.find_first_of("(,)"));
    rest.remove_prefix(word.size());
    if (!skip("(")) return leaf(word);
    Operands operands;
    do operands.push_back(expression(depth + 1));
    while (skip(", "));
    require(skip(")"));
    if (word == "table") return look_up(operands);
    if (operands.size() == 1) return unary(word, operands[0]);
    if (operands.size() == 2) return binary(word, operands[0], operands[1]);
    require(word == "where" && operands.size() == 3);
    return where(operands[0], operands[1], operands[2]);
  }

  int leaf(std::string_view word) {
    if (word == "score") return emit({Op::kScore, true, {}, true, true});
    if (word == "query") return emit({Op::kQuery, false, {}, true, false});
    if (word == "head") return emit({Op::kHead, false, {}, true, false});
    if (word == "key") return emit({Op::kKey, false, {}, false, true});
    if (word == "True" || word == "False") return truth(integer(word == "True"));
    const bool is_negative = word.starts_with('-');
    word.remove_prefix(is_negative);
    if (word.find_first_of(".en") != word.npos) return real((is_negative ? -1 : 1) * decimal(word));
    return integer(is_negative ? -digits(word) : digits(word));
  }

  static uint64_t digits(std::string_view word) {
    require(!word.empty() && word.find_first_not_of("0123456789") == word.npos);
    uint64_t number = 0;
    for (const char digit : word) number = 10 * number + (digit - '0');
    return number;
  }

  // As Python writes a float. `strtod` would depend on the locale.
  static double decimal(std::string_view word) {
    if (word == "inf" || word == "nan") return word == "inf" ? INFINITY : NAN;
    double exponent = 0;
    if (const size_t e = word.find('e'); e != word.npos) {
      require(word.size() > e + 2);
      exponent = (word[e + 1] == '-' ? -1.0 : 1.0) * digits(word.substr(e + 2));
      word = word.substr(0, e);
    }
    const size_t point = word.find('.');
    double number = digits(word.substr(0, point));
    if (point != word.npos)
      number += digits(word.substr(point + 1)) / std::pow(10.0, word.size() - point - 1);
    return number * std::pow(10.0, exponent);
  }

  // --- torch's functions, in terms of the instructions ---

  int unary(std::string_view name, int x) {
    if (name == "float") return truth(as_float(x), false);
    if (name == "bool") return binary("ne", x, integer(0));
    if (name == "logical_not") return binary("eq", x, integer(0));
    if (name == "neg") return binary("mul", x, integer(-1));
    if (name == "abs") return binary("maximum", x, unary("neg", x));
    if (name == "tanh") return apply(Op::kTanh, true, {x});
    if (name == "float16") return apply(Op::kRoundToFloat16, true, {x});
    if (name == "bfloat16") return apply(Op::kRoundToBfloat16, true, {x});
    if (name == "bitwise_not" && instructions[x].is_truth) return unary("logical_not", x);
    if (name == "bitwise_not") return binary("bitwise_xor", x, integer(-1));
    if (name == "int") return truth(as_integer(x), false);
    if (name == "uint8") return binary("bitwise_and", unary("int", x), integer(UINT8_MAX));
    const int bits = name == "int8" ? 8 : name == "int16" ? 16 : 32;
    require(bits < 32 || name == "int32");
    const int64_t half = int64_t(1) << (bits - 1);
    const int lifted = binary("add", as_integer(x), integer(half));
    return binary("sub", binary("bitwise_and", lifted, integer(2 * half - 1)), integer(half));
  }

  int binary(std::string_view name, int x, int y) {
    const bool is_float = has_fraction(x) || has_fraction(y);
    const bool are_truths = instructions[x].is_truth && instructions[y].is_truth;
    if (name == "add") return apply(Op::kAdd, is_float, {x, y});
    if (name == "sub") return apply(Op::kSub, is_float, {x, y});
    if (name == "mul") return apply(Op::kMul, is_float, {x, y});
    if (name == "div") return apply(Op::kDiv, true, {x, y});
    if (name == "minimum") return apply(Op::kMinimum, is_float, {x, y});
    if (name == "maximum") return apply(Op::kMaximum, is_float, {x, y});
    if (name == "eq") return truth(apply(Op::kEqual, is_float, {x, y}));
    if (name == "lt") return truth(apply(Op::kLess, is_float, {x, y}));
    if (name == "le") return truth(apply(Op::kLessOrEqual, is_float, {x, y}));
    if (name == "gt") return binary("lt", y, x);
    if (name == "ge") return binary("le", y, x);
    if (name == "ne") return unary("logical_not", binary("eq", x, y));
    if (name == "floor_divide") return apply(Op::kFloorDivide, false, {x, y});
    if (name == "remainder") return apply(Op::kRemainder, false, {x, y});
    if (name == "bitwise_and") return truth(apply(Op::kAnd, false, {x, y}), are_truths);
    if (name == "bitwise_or") return truth(apply(Op::kOr, false, {x, y}), are_truths);
    require(name == "bitwise_xor");
    return truth(apply(Op::kXor, false, {x, y}), are_truths);
  }

  int where(int condition, int x, int y) {
    const bool are_truths = instructions[x].is_truth && instructions[y].is_truth;
    const bool is_float = has_fraction(x) || has_fraction(y);
    return truth(apply(Op::kWhere, is_float, {condition, x, y}), are_truths);
  }

  // The operands are the table's number, and an index for each of its dimensions.
  int look_up(const Operands& operands) {
    const Instruction first = instructions[operands[0]];
    require(first.op == Op::kNumber && !first.is_float && uint64_t(first.integer) < tables.size());
    const Table& table = tables[first.integer];
    require(!table.sizes.empty() && operands.size() == 1 + table.sizes.size());
    int start = integer(0);
    for (size_t dim = 0; dim + 1 < table.sizes.size(); dim++) {
      const int index = apply(Op::kInside, false, {operands[1 + dim], integer(table.sizes[dim])});
      start = binary("mul", binary("add", start, index), integer(table.sizes[dim + 1]));
    }
    const int value = apply(Op::kLookUp, false, {start, operands.back()});
    instructions[value].is_float = table.type != Table::kInt64 && table.type != Table::kBool;
    instructions[value].integer = first.integer;
    return truth(value, table.type == Table::kBool);
  }

  // --- The instructions ---

  int emit(const Instruction& instruction) {
    instructions.push_back(instruction);
    return instructions.size() - 1;
  }

  int real(double x) { return emit({.op = Op::kNumber, .is_float = true, .real = float(x)}); }
  int integer(int64_t x) { return emit({.op = Op::kNumber, .is_float = false, .integer = x}); }

  int truth(int x, bool is_truth = true) {
    instructions[x].is_truth = is_truth;
    return x;
  }

  bool has_fraction(int x) const { return instructions[x].is_float && !instructions[x].is_truth; }

  int convert(Op op, int x) {
    const Instruction from = instructions[x];
    return emit({op, !from.is_float, {x}, from.by_query, from.by_slot, from.is_truth});
  }

  int as_float(int x) { return instructions[x].is_float ? x : convert(Op::kToFloat, x); }

  int as_integer(int x) {
    require(!has_fraction(x));
    return instructions[x].is_float ? convert(Op::kToInteger, x) : x;
  }

  int apply(Op op, bool is_float, const Operands& operands) {
    Instruction instruction{op, is_float};
    for (size_t i = 0; i < operands.size(); i++) {
      instruction.operands[i] = is_float ? as_float(operands[i]) : as_integer(operands[i]);
      instruction.by_query |= instructions[operands[i]].by_query;
      instruction.by_slot |= instructions[operands[i]].by_slot;
    }
    return emit(instruction);
  }

  std::string_view rest;  // of the text
};

}  // namespace sh
