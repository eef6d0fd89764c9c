#include <utility>

#include "xla_plugin/c_api/table.h"

namespace pocketpod::c_api {
namespace {

struct ErrorHandle : PJRT_Error {
  Status status;
};

const Status& StatusOf(const PJRT_Error* error) {
  return static_cast<const ErrorHandle*>(error)->status;
}

constexpr PJRT_Error_FunctionTable kErrorFunctions = {
    .struct_size = PJRT_Error_FunctionTable_STRUCT_SIZE,
    .instance_size = sizeof(ErrorHandle),
    .extension_start = nullptr,
    .destroy = [](PJRT_Error* error) { delete static_cast<ErrorHandle*>(error); },
    .message = [](const PJRT_Error* error, const char** message,
                  size_t* size) { SetOutput(StatusOf(error).message, *message, *size); },
    .get_code =
        [](const PJRT_Error* error) { return static_cast<PJRT_Error_Code>(StatusOf(error).code); },
    // Our errors carry no payloads.
    .for_each_payload = [](const PJRT_Error*, PJRT_Error_PayloadVisitor, void*) {},
};

}  // namespace

PJRT_Error* ToError(Status status) {
  return status.ok() ? nullptr : new ErrorHandle{{&kErrorFunctions}, std::move(status)};
}

void AddErrorFunctions(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) {
    kErrorFunctions.destroy(args->error);
  };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    kErrorFunctions.message(args->error, &args->message, &args->message_size);
  };
  Bind(api.PJRT_Error_GetCode,
       [](auto& args) { args.code = kErrorFunctions.get_code(args.error); });
  Bind(api.PJRT_Error_ForEachPayload, [](auto& args) {
    kErrorFunctions.for_each_payload(args.error, args.visitor, args.user_arg);
  });
}

}  // namespace pocketpod::c_api
