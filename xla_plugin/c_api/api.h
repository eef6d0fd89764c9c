#ifndef XLA_PLUGIN_C_API_API_H_
#define XLA_PLUGIN_C_API_API_H_

#include <memory>

#include "xla/pjrt/c/pjrt_c_api.h"
#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/runtime.h"
#include "xla_plugin/topology/spec.h"

namespace pocketpod::c_api {

const PJRT_Api& Api();

// Gives the plugin its engine, once and for the life of the process. No client can be created
// before that. PJRT_Plugin_Attributes returns `attributes`.
Runtime& Install(std::shared_ptr<Engine> engine, const Options& attributes);

// While one is in scope, every device reports process index 0 to this thread. jaxlib gives memories
// only to the compile-only devices of process 0, and silently drops the others' memory kinds.
class ScopedSingleProcess {
 public:
  ScopedSingleProcess();
  ScopedSingleProcess(const ScopedSingleProcess&) = delete;
  ScopedSingleProcess& operator=(const ScopedSingleProcess&) = delete;
  ~ScopedSingleProcess();
};

}  // namespace pocketpod::c_api

#endif  // XLA_PLUGIN_C_API_API_H_
