#ifndef XLA_PLUGIN_BASE_STATUS_H_
#define XLA_PLUGIN_BASE_STATUS_H_

#include <cstdint>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "xla_plugin/base/strings.h"

namespace pocketpod {

// The canonical status codes, with the numbers that Abseil and PJRT give them.
enum class Code : uint8_t {
  kOk = 0,
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kOutOfRange = 11,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
  kUnauthenticated = 16,
};

// The outcome of asynchronous work. Synchronous calls throw Error instead.
struct Status {
  Code code = Code::kOk;
  std::string message;

  bool ok() const { return code == Code::kOk; }
};

class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(Code code, const Parts&... message)
      : std::runtime_error(StrCat(message...)), code_(code) {}

  Code code() const { return code_; }

 private:
  Code code_;
};

inline void ThrowIfError(const Status& status) {
  if (!status.ok()) throw Error(status.code, status.message);
}

// Runs `work` and returns what it threw. There is no `catch (...)`: an exiting interpreter ends
// its daemon threads by unwinding them, and swallowing that aborts the process.
template <typename Work>
Status Catch(Work&& work) {
  try {
    std::forward<Work>(work)();
    return {};
  } catch (const Error& error) {
    return {error.code(), error.what()};
  } catch (const std::bad_alloc&) {
    return {Code::kResourceExhausted, "This machine is out of memory."};
  } catch (const std::exception& error) {
    return {Code::kInternal, error.what()};
  }
}

}  // namespace pocketpod

#endif  // XLA_PLUGIN_BASE_STATUS_H_
