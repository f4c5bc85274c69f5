#include "program.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <unordered_map>

namespace gq {
namespace {

using Kind = Operand::Kind;

int64_t read_integer(const char* text, int base = 10) {
  char* end = nullptr;
  const int64_t number =
      base == 10 ? std::strtoll(text, &end, base) : std::strtoull(text, &end, base);
  GQ_CHECK(end != text && !*end, "the program is damaged at '", text, "'");
  return number;
}

// A word has %XX for each byte that could be mistaken for the text's own.
std::string unquoted(std::string_view word) {
  std::string plain;
  for (size_t at = 0; at < word.size(); ++at) {
    const bool is_quoted = word[at] == '%';
    plain +=
        is_quoted ? char(read_integer(std::string(word.substr(at + 1, 2)).c_str(), 16)) : word[at];
    at += 2 * is_quoted;
  }
  return plain;
}

Operand read_operand(const std::string& token) {
  Operand operand;
  const char* const rest = token.c_str() + 1;
  if (token[0] == '%' || token[0] == '#') {
    operand = {token[0] == '%' ? Kind::tensor : Kind::size, read_integer(rest)};
  } else if (token[0] == '~') {
    // As its bits, which no locale changes.
    const int64_t bits = read_integer(rest, 16);
    operand.kind = Kind::real;
    std::memcpy(&operand.real, &bits, sizeof bits);
  } else if (token[0] == ':') {
    operand = {Kind::word, 0, 0, unquoted(rest)};
  } else if (token != "_") {
    operand = {Kind::integer, read_integer(token.c_str())};
  }
  return operand;
}

// Leaves out empty parts. A stream would do, but on Windows libc++'s table of white space dangles
// once the process changes its locale.
std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  for (size_t end = 0, at; (at = text.find_first_not_of(separators, end)) != text.npos;) {
    end = text.find_first_of(separators, at);
    parts.emplace_back(text.substr(at, end - at));
  }
  return parts;
}

// The first two words are the step's number of results and its name.
Operands read_operands(const std::vector<std::string>& words) {
  Operands operands;
  Operands* open = &operands;
  for (size_t i = 2; i < words.size(); ++i) {
    const std::string& token = words[i];
    if (token == "[" && open == &operands) {
      open = &operands.emplace_back(Operand{Kind::list}).items;
    } else if (token == "]") {
      open = &operands;
    } else {
      open->push_back(read_operand(token));
    }
  }
  return operands;
}

// Chains each element-wise step whose only reader is another, unless much is computed between them,
// for which the chain's operands would stay in memory.
void chain_steps(Program& program) {
  const std::vector<int64_t> read_counts = program.read_counts();
  std::unordered_map<int64_t, Step*> recent;
  int64_t next_index = program.input_count;
  for (Step& step : program.steps) {
    if (step.kind->is_element_wise) {
      for_tensors(step.operands, [&](int64_t index) {
        if (read_counts[index] == 1 && recent.count(index)) recent[index]->is_chained = true;
      });
      recent[next_index] = &step;
    } else if (!step.kind->is_view && step.result_count) {
      recent.clear();
    }
    next_index += step.result_count;
  }
}

}  // namespace

Expression Frame::take_expression(int64_t index) {
  const auto found = std::find_if(expressions.begin(), expressions.end(),
                                  [&](const auto& waiting) { return waiting.first == index; });
  GQ_CHECK(found != expressions.end(), "the program is damaged");
  Expression taken = std::move(found->second);
  expressions.erase(found);
  return taken;
}

std::vector<int64_t> Program::read_counts() const {
  std::vector<int64_t> counts(tensor_count);
  for (const int64_t index : outputs) ++counts[index];
  for (const Step& step : steps)
    for_tensors(step.operands, [&](int64_t index) { ++counts[index]; });
  return counts;
}

Program::Program(const std::string& text) {
  constexpr int64_t kMostResults = 1 << 20;
  for (const std::string& line : split(text, ";")) {
    const std::vector<std::string> words = split(line, " \t\r\n");
    GQ_CHECK(words.size() >= 2, "the program is damaged at '", line, "'");
    const std::string& name = words[1];
    const int64_t results = read_integer(words[0].c_str());
    GQ_CHECK(results >= 0 && results <= kMostResults, "the program is damaged at '", line, "'");
    Operands operands = read_operands(words);
    for_tensors(operands, [&](int64_t index) {
      GQ_CHECK(index >= 0 && index < tensor_count, "the program is damaged at '", line, "'");
      if (name == "return") outputs.push_back(index);
    });
    if (name == "inputs") {
      GQ_CHECK(tensor_count == 0, "the program is damaged at '", line, "'");
      input_count = results;
    } else if (name != "return") {
      steps.push_back({&step_kind(name), std::move(operands), results});
    }
    if (name != "return") tensor_count += results;
  }

  join_steps(*this);
  chain_steps(*this);
  std::vector<bool> escapes(tensor_count), is_read_later(tensor_count);
  for (const int64_t index : outputs) escapes[index] = is_read_later[index] = true;
  int64_t first = tensor_count, next_weight = -1;
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    const auto note_read = [&](int64_t index) {
      if (!is_read_later[index] && index >= input_count) step->last_reads.push_back(index);
      is_read_later[index] = true;
    };
    step->next_weight = next_weight;
    const size_t at = step->kind->name == "dynamic_linear" ? 1 : 3;
    if (step->kind->name.find("linear") != std::string_view::npos && at < step->operands.size()) {
      const Operand& weight = step->operands[at];
      next_weight =
          weight.kind == Kind::tensor && weight.integer < input_count ? weight.integer : -1;
    }
    first -= step->result_count;
    for (int64_t index = first; index < first + step->result_count; ++index) {
      step->escapes = step->escapes || escapes[index];
      note_read(index);
    }
    for_tensors(step->operands, [&](int64_t index) {
      if (step->escapes && step->kind->is_view) escapes[index] = true;
      note_read(index);
    });
  }
}

}  // namespace gq
