#include <memory>

#include "xla_plugin/c_api/handles.h"
#include "xla_plugin/c_api/table.h"

namespace pocketpod::c_api {

void AddEventFunctions(PJRT_Api& api) {
  Bind(api.PJRT_Event_Create,
       [](auto& args) { args.event = new PJRT_Event{std::make_shared<Event>()}; });
  Bind(api.PJRT_Event_Set, [](auto& args) {
    // A callback may destroy the handle.
    const std::shared_ptr<Event> event = args.event->event;
    event->Set(ToStatus(args.error_code, args.error_message, args.error_message_size));
  });
  Bind(api.PJRT_Event_Destroy, [](auto& args) { delete args.event; });
  Bind(api.PJRT_Event_IsReady, [](auto& args) { args.is_ready = args.event->event->is_set(); });
  const auto await = [](auto& args) { ThrowIfError(InstalledRuntime().Await(*args.event->event)); };
  Bind(api.PJRT_Event_Await, await);
  Bind(api.PJRT_Event_Error, await);
  Bind(api.PJRT_Event_OnReady, [](auto& args) {
    const std::shared_ptr<Event> event = args.event->event;
    event->OnSet([callback = args.callback, user_arg = args.user_arg](const Status& status) {
      callback(ToError(status), user_arg);
    });
  });
}

}  // namespace pocketpod::c_api
