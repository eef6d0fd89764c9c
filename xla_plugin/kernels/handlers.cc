#include "xla_plugin/kernels/handlers.h"

#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "xla/ffi/api/ffi.h"
#include "xla_plugin/kernels/operations.h"

namespace pocketpod::kernels {
namespace {

namespace ffi = xla::ffi;

using Handle = ffi::BufferR0<ffi::U32>;
using Numbers = ffi::Span<const int64_t>;

// The runs that are in progress. No run has the handle 0.
class Runs {
 public:
  // The table is never destroyed, since XLA's threads may outlive the process's static objects.
  static Runs& Get() {
    static auto& runs = *new Runs;
    return runs;
  }

  uint32_t Add(std::unique_ptr<Run> run) {
    const std::scoped_lock lock(mutex_);
    do ++last_;
    while (last_ == 0 || runs_.contains(last_));
    runs_[last_] = std::move(run);
    return last_;
  }

  Run* Find(uint32_t handle) {
    const std::scoped_lock lock(mutex_);
    const auto found = runs_.find(handle);
    return found == runs_.end() ? nullptr : found->second.get();
  }

  std::unique_ptr<Run> Take(uint32_t handle) {
    const std::scoped_lock lock(mutex_);
    auto node = runs_.extract(handle);
    return node ? std::move(node.mapped()) : nullptr;
  }

 private:
  std::mutex mutex_;
  uint32_t last_ = 0;
  std::unordered_map<uint32_t, std::unique_ptr<Run>> runs_;
};

std::span<uint8_t> BytesOf(const ffi::AnyBuffer& buffer) {
  return {static_cast<uint8_t*>(buffer.untyped_data()), buffer.size_bytes()};
}

ffi::Error ToFfi(const Status& status) {
  return status.ok() ? ffi::Error::Success() : ffi::Error::Internal(status.message);
}

ffi::Error Begin(ffi::Result<Handle> handle, std::string_view text, Numbers words) {
  return ToFfi(Catch([&] {
    const std::span numbers(words.begin(), words.size());
    *handle->typed_data() = Runs::Get().Add(std::make_unique<Run>(text, numbers));
  }));
}

ffi::Error Operate(Handle handle, ffi::RemainingArgs operands, ffi::Result<Handle> next,
                   ffi::RemainingRets results, std::string_view operation, std::string_view text,
                   Numbers words, Numbers holes) {
  const uint32_t id = *next->typed_data() = *handle.typed_data();
  return ToFfi(Catch([&] {
    Call call{operation, text, {words.begin(), words.end()}, {}, {}};
    for (size_t i = 0; i < operands.size(); ++i) {
      const ffi::AnyBuffer operand = operands.get<ffi::AnyBuffer>(i).value();
      if (i < holes.size()) {
        call.words.at(holes[i]) = *operand.reinterpret_data<int32_t>();
      } else {
        call.data = BytesOf(operand);
      }
    }
    for (size_t i = 0; i < results.size(); ++i) {
      call.results.push_back(BytesOf(*results.get<ffi::AnyBuffer>(i).value()));
    }
    const std::unique_ptr<Run> ending = operation == "end" ? Runs::Get().Take(id) : nullptr;
    if (Run* run = ending ? ending.get() : Runs::Get().Find(id)) {
      run->Apply(call);
    } else {
      ClearResults(call);
    }
  }));
}

}  // namespace

XLA_FFI_Error* BeginHandler(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ret<Handle>()
                                   .Attr<std::string_view>("text")
                                   .Attr<Numbers>("words")
                                   .To(Begin)
                                   .release();
  return handler->Call(frame);
}

XLA_FFI_Error* OperationHandler(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Arg<Handle>()
                                   .RemainingArgs()
                                   .Ret<Handle>()
                                   .RemainingRets()
                                   .Attr<std::string_view>("operation")
                                   .Attr<std::string_view>("text")
                                   .Attr<Numbers>("words")
                                   .Attr<Numbers>("holes")
                                   .To(Operate)
                                   .release();
  return handler->Call(frame);
}

}  // namespace pocketpod::kernels
