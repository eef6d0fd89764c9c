#include "xla_plugin/topology/name.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/topology/slice_shape.h"
#include "xla_plugin/topology/spelling.h"

namespace pocketpod {
namespace {

constexpr size_t kMaxNameBytes = 256;
// Larger numbers are read as this one. It exceeds every pod, and its cube fits in 64 bits.
constexpr int kHuge = 1'000'000;
// The cloud's 8-chip types of two-dimensional chips are one host, unlike libtpu's 2x4.
constexpr int kChipsOfLargestSingleHost = 8;

// Returns the numbers in "4x4x8", or none if the text has another form.
std::vector<int> ParseNumbers(std::string_view text) {
  std::vector<int> numbers;
  bool in_number = false;
  for (const char c : text) {
    if (c >= '0' && c <= '9') {
      if (!in_number) numbers.push_back(0);
      numbers.back() = std::min((numbers.back() * 10) + (c - '0'), kHuge);
    } else if (c != 'x' || !in_number) {
      return {};
    }
    in_number = c != 'x';
  }
  return in_number ? numbers : std::vector<int>();
}

// Returns the numbers in text of any form, to build a suggestion from.
std::vector<int> GuessNumbers(std::string_view text) {
  std::string tidy;
  for (const char c : text) {
    const bool is_digit = c >= '0' && c <= '9';
    if (is_digit || (!tidy.empty() && tidy.back() != 'x')) tidy += is_digit ? c : 'x';
  }
  if (tidy.ends_with('x')) tidy.pop_back();
  return ParseNumbers(tidy);
}

std::optional<Coords> AsShape(const Chip& chip, const std::vector<int>& numbers) {
  if (numbers.size() == 2 && chip.axes == 2) return Coords{numbers[0], numbers[1], 1};
  if (numbers.size() == 3 && (chip.axes == 3 || numbers[2] == 1)) {
    return Coords{numbers[0], numbers[1], numbers[2]};
  }
  return std::nullopt;
}

// Returns a valid name for `chip` that keeps as much of `numbers` as it can.
std::string Suggest(const Chip& chip, const std::vector<int>& numbers) {
  if (numbers.size() == 1) {
    const int64_t chips = NearestCloudChipCount(chip, numbers[0] / chip.units_per_chip);
    return StrCat(chip.name, "-", chips * chip.units_per_chip);
  }
  if (const auto shape = AsShape(chip, numbers)) {
    const bool possible = !WhyImpossible(chip, *shape, DefaultHostBounds(*shape));
    return SliceName(chip, possible ? *shape : NearestShape(chip, *shape));
  }
  int64_t chips = numbers.empty() ? 4 : 1;
  for (const int n : numbers) chips = std::min<int64_t>(chips * n, kHuge);
  return SliceName(
      chip, CloudShape(chip, NearestCloudChipCount(chip, chips)).value_or(chip.largest_slice));
}

// Splits at the last separator, since a chip's name may hold some: "tpu-v5-lite:2x2".
std::pair<std::string, std::string> SplitChipFromSize(const std::string& name) {
  size_t at = name.find_last_of(":=");
  if (at == std::string::npos) at = name.find_last_of("- ");
  if (at == std::string::npos) {
    // The chip and the size may have been separated only by a space, as in "v5e 4x4".
    for (size_t length = name.size(); length > 0; --length) {
      const std::string chip = name.substr(0, length);
      if (FindChip(chip) != nullptr && ParseNumbers(name.substr(length)).size() > 1) {
        return {chip, name.substr(length)};
      }
    }
    return {name, ""};
  }
  std::string chip = name.substr(0, at);
  std::erase(chip, '-');
  return {chip, name.substr(at + 1)};
}

}  // namespace

void RejectName(std::string_view name, std::string_view reason, std::string_view suggestion) {
  throw Error(Code::kInvalidArgument, Quote(name), " is not a TPU topology: ", reason,
              ". Did you mean '", suggestion, "'?");
}

NamedSlice ParseName(std::string_view name) {
  if (name.size() > kMaxNameBytes) RejectName(name, "it is far too long", "v5e:4x4");
  const auto [chip_name, size] = SplitChipFromSize(Normalize(name));
  const std::vector<int> numbers = ParseNumbers(size);
  if (chip_name.empty() || !ParseNumbers(chip_name).empty()) {
    const std::vector<int> guessed = GuessNumbers(name);
    RejectName(name, "it names no chip",
               Suggest(NearestChip(guessed.size() == 3 ? "v5p" : "v5e"), guessed));
  }

  const Chip* chip = FindChip(chip_name);
  if (chip == nullptr) {
    const size_t digits = chip_name.find_last_not_of("0123456789") + 1;
    if (const Chip* meant = FindChip(chip_name.substr(0, digits)); meant && size.empty()) {
      RejectName(name, "a hyphen must come before the size",
                 Suggest(*meant, GuessNumbers(chip_name.substr(digits))));
    }
    std::vector<std::string_view> known;
    for (const Chip& each : Chips()) known.push_back(each.name);
    RejectName(name, StrCat("the chip is unknown (there are ", StrJoin(known, ", "), ")"),
               Suggest(NearestChip(chip_name), GuessNumbers(size)));
  }
  const auto reject = [&](const auto&... reason) {
    RejectName(name, StrCat(reason...), Suggest(*chip, GuessNumbers(size)));
  };
  if (numbers.empty())
    reject("the chip must be followed by a shape or a size, and by nothing else");

  if (numbers.size() == 1) {
    const auto shape = CloudShape(*chip, numbers[0] / chip->units_per_chip);
    if (shape && numbers[0] % chip->units_per_chip == 0) {
      const bool one_host = chip->axes == 2 && Volume(*shape) <= kChipsOfLargestSingleHost;
      return {chip, *shape, one_host ? *shape : DefaultHostBounds(*shape)};
    }
    reject("no ", chip->name, " slice has that many ",
           chip->units_per_chip == 1 ? "chips" : "cores (two to a chip)");
  }
  if (const auto shape = AsShape(*chip, numbers)) return {chip, *shape, DefaultHostBounds(*shape)};
  RejectName(name, StrCat("a ", chip->name, " slice has ", chip->axes, " axes"),
             Suggest(*chip, numbers));
}

}  // namespace pocketpod
