#include "xla_plugin/c_api/named_values.h"

#include <string>
#include <utility>
#include <variant>

#include "xla_plugin/base/status.h"

namespace pocketpod::c_api {
namespace {

struct Setter {
  PJRT_NamedValue& out;

  void operator()(bool value) const {
    out.type = PJRT_NamedValue_kBool;
    out.bool_value = value;
  }
  void operator()(int64_t value) const {
    out.type = PJRT_NamedValue_kInt64;
    out.int64_value = value;
  }
  void operator()(float value) const {
    out.type = PJRT_NamedValue_kFloat;
    out.float_value = value;
  }
  void operator()(const std::string& value) const {
    out.type = PJRT_NamedValue_kString;
    out.string_value = value.data();
    out.value_size = value.size();
  }
  void operator()(const std::vector<int64_t>& value) const {
    out.type = PJRT_NamedValue_kInt64List;
    out.int64_array_value = value.data();
    out.value_size = value.size();
  }
};

OptionValue ToValue(const PJRT_NamedValue& value) {
  switch (value.type) {
    case PJRT_NamedValue_kBool:
      return value.bool_value;
    case PJRT_NamedValue_kInt64:
      return value.int64_value;
    case PJRT_NamedValue_kFloat:
      return value.float_value;
    case PJRT_NamedValue_kString:
      return std::string(value.string_value, value.value_size);
    case PJRT_NamedValue_kInt64List:
      return std::vector(value.int64_array_value, value.int64_array_value + value.value_size);
  }
  throw Error(Code::kInvalidArgument, "The option ", Quote({value.name, value.name_size}),
              " has a value of an unknown type.");
}

}  // namespace

NamedValues::NamedValues(Options values) : values_(std::move(values)) {
  array_.reserve(values_.size());
  for (const auto& [name, value] : values_) {
    PJRT_NamedValue& out = array_.emplace_back();
    out.struct_size = PJRT_NamedValue_STRUCT_SIZE;
    out.name = name.data();
    out.name_size = name.size();
    out.value_size = 1;
    std::visit(Setter{out}, value);
  }
}

Options ToOptions(std::span<const PJRT_NamedValue> values) {
  Options options;
  for (const PJRT_NamedValue& value : values) {
    options.insert_or_assign(std::string(value.name, value.name_size), ToValue(value));
  }
  return options;
}

}  // namespace pocketpod::c_api
