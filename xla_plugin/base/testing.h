#ifndef XLA_PLUGIN_BASE_TESTING_H_
#define XLA_PLUGIN_BASE_TESTING_H_

#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "xla_plugin/base/status.h"

namespace pocketpod {

inline testing::AssertionResult IsError(const Status& status, Code code, std::string_view text) {
  if (status.code == code && status.message.find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "code " << static_cast<int>(status.code) << ": " << status.message;
}

}  // namespace pocketpod

// Expects `statement` to throw an Error with `code` whose message contains `text`.
#define EXPECT_ERROR(statement, code, text) \
  EXPECT_TRUE(::pocketpod::IsError(::pocketpod::Catch([&] { statement; }), code, text))

#endif  // XLA_PLUGIN_BASE_TESTING_H_
