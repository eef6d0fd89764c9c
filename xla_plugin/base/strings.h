#ifndef XLA_PLUGIN_BASE_STRINGS_H_
#define XLA_PLUGIN_BASE_STRINGS_H_

#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>
#include <string_view>

namespace pocketpod {

template <typename... Parts>
std::string StrCat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

template <typename Range>
std::string StrJoin(const Range& parts, std::string_view separator) {
  std::ostringstream out;
  std::string_view before;
  for (const auto& part : parts) {
    out << before << part;
    before = separator;
  }
  return std::move(out).str();
}

// Returns text such as "12 B" or "1.5 GiB".
inline std::string FormatBytes(int64_t bytes) {
  constexpr std::string_view kPrefixes = "KMGTPE";
  if (bytes < 1024) return StrCat(bytes, " B");
  auto amount = static_cast<double>(bytes) / 1024;
  size_t prefix = 0;
  for (; amount >= 1024; ++prefix) amount /= 1024;
  return StrCat(std::fixed, std::setprecision(1), amount, " ", kPrefixes[prefix], "iB");
}

// Makes untrusted text fit for a message. The result is truncated if it is long, and is always
// valid UTF-8 without control characters, since Python has to decode the message.
inline std::string Printable(std::string_view text, size_t max_bytes = 200) {
  constexpr std::string_view kTimes = "×";
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string shown;
  size_t at = 0;
  for (; at < text.size() && at < max_bytes; ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    if (text.substr(at).starts_with(kTimes)) {
      shown += kTimes;
      at += kTimes.size() - 1;
    } else if (byte < ' ' || byte > '~') {
      shown += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
    } else {
      shown += text[at];
    }
  }
  return at < text.size() ? shown + "..." : shown;
}

// Returns a user's input in quotes, made printable.
inline std::string Quote(std::string_view text) { return StrCat("'", Printable(text, 80), "'"); }

}  // namespace pocketpod

#endif  // XLA_PLUGIN_BASE_STRINGS_H_
