#include "xla_plugin/hosts/chatter.h"

#include <memory>
#include <streambuf>
#include <string_view>

namespace pocketpod::hosts {
namespace {

// Many threads write such a line at once, each in several pieces.
thread_local bool is_in_chatter = false;

class Filter : public std::streambuf {
 public:
  explicit Filter(std::streambuf* next) : next_(next) {}

 protected:
  std::streamsize xsputn(const char* data, std::streamsize size) override {
    const std::string_view text(data, size);
    if (!is_in_chatter && !text.starts_with("[Gloo] Rank ")) return next_->sputn(data, size);
    is_in_chatter = !text.ends_with('\n');
    return size;
  }

  int_type overflow(int_type value) override {
    if (traits_type::eq_int_type(value, traits_type::eof())) return traits_type::not_eof(value);
    const char one = traits_type::to_char_type(value);
    return xsputn(&one, 1) == 1 ? value : traits_type::eof();
  }

  int sync() override { return next_->pubsync(); }

 private:
  std::streambuf* next_;
};

}  // namespace

void DropGlooChatter(std::ostream& stream) {
  // It is never destroyed, since std::cout is flushed after all else has been.
  stream.rdbuf(std::make_unique<Filter>(stream.rdbuf()).release());
}

}  // namespace pocketpod::hosts
