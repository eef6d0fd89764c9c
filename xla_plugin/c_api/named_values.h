#ifndef XLA_PLUGIN_C_API_NAMED_VALUES_H_
#define XLA_PLUGIN_C_API_NAMED_VALUES_H_

#include <span>
#include <vector>

#include "xla/pjrt/c/pjrt_c_api.h"
#include "xla_plugin/topology/spec.h"

namespace pocketpod::c_api {

// Owns an array of PJRT_NamedValue and all that it points to.
class NamedValues {
 public:
  explicit NamedValues(Options values);
  NamedValues(const NamedValues&) = delete;
  NamedValues& operator=(const NamedValues&) = delete;

  const PJRT_NamedValue* data() const { return array_.data(); }
  size_t size() const { return array_.size(); }

 private:
  Options values_;
  std::vector<PJRT_NamedValue> array_;
};

Options ToOptions(std::span<const PJRT_NamedValue> values);

}  // namespace pocketpod::c_api

#endif  // XLA_PLUGIN_C_API_NAMED_VALUES_H_
