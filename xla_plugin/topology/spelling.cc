#include "xla_plugin/topology/spelling.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

namespace pocketpod {
namespace {

// Characters that keyboards and pasted documents produce, and the plain ones that they stand for.
constexpr std::array<std::pair<std::string_view, char>, 11> kLookalikes = {{
    {"\u00d7", 'x'},
    {"*", 'x'},
    {"\u2011", '-'},
    {"\u2013", '-'},
    {"_", '-'},
    {"\u00a0", ' '},
    {"\"", ' '},
    {"'", ' '},
    {"\t", ' '},
    {"\r", ' '},
    {"\n", ' '},
}};

bool IsDigit(char c) { return c >= '0' && c <= '9'; }

char TakePlainCharacter(std::string_view& text) {
  for (const auto& [lookalike, plain] : kLookalikes) {
    if (text.starts_with(lookalike)) {
      text.remove_prefix(lookalike.size());
      return plain;
    }
  }
  const char c = text.front();
  text.remove_prefix(1);
  return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
}

}  // namespace

std::string Normalize(std::string_view text) {
  std::string plain;
  bool after_space = false;
  while (!text.empty()) {
    const char c = TakePlainCharacter(text);
    if (c != ' ') {
      if (after_space && IsDigit(c) && !plain.empty() && IsDigit(plain.back())) plain += ' ';
      plain += c;
    }
    after_space = c == ' ';
  }
  return plain;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace pocketpod
