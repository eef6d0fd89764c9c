// How functions get into the PJRT table. Each handle's file adds its own.

#ifndef XLA_PLUGIN_C_API_TABLE_H_
#define XLA_PLUGIN_C_API_TABLE_H_

#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>

#include "xla/pjrt/c/pjrt_c_api.h"
#include "xla/pjrt/c/pjrt_c_api_layouts_extension.h"
#include "xla/pjrt/c/pjrt_c_api_memory_descriptions_extension.h"
#include "xla/pjrt/c/pjrt_c_api_shardings_extension.h"
#include "xla/pjrt/extensions/cross_host_transfers/pjrt_c_api_cross_host_transfers_extension.h"
#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/runtime.h"

namespace pocketpod::c_api {

struct Table {
  PJRT_Api api;
  PJRT_CrossHostTransfers_Extension transfers;
  PJRT_Layouts_Extension layouts;
  PJRT_MemoryDescriptions_Extension memory_descriptions;
  PJRT_Shardings_Extension shardings;
};

void AddBufferFunctions(PJRT_Api& api);
void AddClientFunctions(PJRT_Api& api);
void AddCrossHostFunctions(PJRT_CrossHostTransfers_Extension& transfers);
void AddDeviceFunctions(PJRT_Api& api);
void AddErrorFunctions(PJRT_Api& api);
void AddEventFunctions(PJRT_Api& api);
void AddExecutableFunctions(PJRT_Api& api, PJRT_Shardings_Extension& shardings);
void AddLayoutFunctions(PJRT_Layouts_Extension& layouts);
void AddLoadedExecutableFunctions(PJRT_Api& api);
void AddMemoryFunctions(PJRT_Api& api);
void AddTopologyFunctions(PJRT_Api& api, PJRT_MemoryDescriptions_Extension& memories);
void AddTransferManagerFunctions(PJRT_Api& api);
void AddUnimplementedFunctions(PJRT_Api& api);

// Throws until Install has been called.
Runtime& InstalledRuntime();

// Null for success. The caller owns the result.
PJRT_Error* ToError(Status status);

inline Status ToStatus(PJRT_Error_Code code, const char* message, size_t size) {
  return {static_cast<Code>(code), std::string(message, size)};
}

// The program and the options among a compile function's arguments.
Source ToSource(const auto& args) {
  return {.format = {args.program->format, args.program->format_size},
          .code = {args.program->code, args.program->code_size},
          .compile_options = {args.compile_options, args.compile_options_size}};
}

// Puts a lambda without captures into `slot`. What it throws becomes the function's PJRT_Error.
template <typename Args, typename Function>
void Bind(PJRT_Error* (*&slot)(Args*), Function /*function*/) {
  slot = [](Args* args) { return ToError(Catch([args] { Function()(*args); })); };
}

// The same for a named function.
template <auto kFunction, typename Args>
void Bind(PJRT_Error* (*&slot)(Args*)) {
  Bind(slot, [](Args& args) { kFunction(args); });
}

// Answers with a pointer and a size. `values` must outlive the call.
template <typename Values, typename Pointer>
void Answer(const Values& values, Pointer& data, size_t& size) {
  data = values.data();
  size = values.size();
}

// The deleter for an answer that its handle owns.
template <typename T>
void KeepAlive(T* /*owned_by_handle*/) {}

// Whether the caller's version of the struct is long enough to have `field`.
template <typename Args, typename Field>
bool Has(const Args& args, const Field& field) {
  return reinterpret_cast<const char*>(&field + 1) <=
         reinterpret_cast<const char*>(&args) + args.struct_size;
}

// Zeroes `field` and all after it in the caller's version of the struct, be it shorter or longer.
template <typename Args, typename Field>
void ZeroFrom(Args& args, Field& field) {
  char* const start = reinterpret_cast<char*>(&args);
  const size_t offset = reinterpret_cast<char*>(&field) - start;
  std::memset(start + offset, 0, args.struct_size - offset);
}

}  // namespace pocketpod::c_api

#endif  // XLA_PLUGIN_C_API_TABLE_H_
