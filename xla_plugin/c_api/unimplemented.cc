// Adds stubs for the functions that JAX has no use for on a pod like this one.

#include "xla_plugin/c_api/table.h"

namespace pocketpod::c_api {

void AddUnimplementedFunctions(PJRT_Api& api) {
#define POCKETPOD_UNIMPLEMENTED(function)                                                  \
  api.function = [](function##_Args* /*args*/) {                                           \
    return ToError({Code::kUnimplemented, "pocketpod does not implement " #function "."}); \
  }
  POCKETPOD_UNIMPLEMENTED(PJRT_AsyncTrackingEvent_Destroy);
  POCKETPOD_UNIMPLEMENTED(PJRT_Buffer_Bitcast);
  POCKETPOD_UNIMPLEMENTED(PJRT_Buffer_CopyRawToHostFuture);
  POCKETPOD_UNIMPLEMENTED(PJRT_Buffer_DonateWithControlDependency);
  POCKETPOD_UNIMPLEMENTED(PJRT_Client_CreateAliasBuffer);
  POCKETPOD_UNIMPLEMENTED(PJRT_Client_CreateViewOfDeviceBuffer);
  POCKETPOD_UNIMPLEMENTED(PJRT_Client_FulfillAliasBuffer);
  POCKETPOD_UNIMPLEMENTED(PJRT_CopyToDeviceStream_AddChunk);
  POCKETPOD_UNIMPLEMENTED(PJRT_CopyToDeviceStream_CurrentBytes);
  POCKETPOD_UNIMPLEMENTED(PJRT_CopyToDeviceStream_Destroy);
  POCKETPOD_UNIMPLEMENTED(PJRT_CopyToDeviceStream_GranuleSize);
  POCKETPOD_UNIMPLEMENTED(PJRT_CopyToDeviceStream_TotalBytes);
  POCKETPOD_UNIMPLEMENTED(PJRT_Device_CreateAsyncTrackingEvent);
  POCKETPOD_UNIMPLEMENTED(PJRT_Device_PoisonExecution);
  POCKETPOD_UNIMPLEMENTED(PJRT_ExecuteContext_Create);
  POCKETPOD_UNIMPLEMENTED(PJRT_ExecuteContext_Destroy);
  POCKETPOD_UNIMPLEMENTED(PJRT_TopologyDescription_MakeCanonicalShapeForMemorySpace);
#undef POCKETPOD_UNIMPLEMENTED
}

}  // namespace pocketpod::c_api
