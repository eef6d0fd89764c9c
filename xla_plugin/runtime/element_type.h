// A row of the table of element types, which Python reads too.

#ifndef XLA_PLUGIN_RUNTIME_ELEMENT_TYPE_H_
#define XLA_PLUGIN_RUNTIME_ELEMENT_TYPE_H_

#include <cstdint>
#include <span>
#include <string_view>

namespace pocketpod {

struct ElementTypeInfo {
  // XLA's name, such as "bf16", and NumPy's, which is empty for a token.
  std::string_view name;
  std::string_view numpy_name;
  // The width on a TPU, which packs types narrower than a byte.
  int bits;
  // The type's values in the enums xla::PrimitiveType and PJRT_Buffer_Type.
  int primitive_type;
  int pjrt_type;
};

std::span<const ElementTypeInfo> ElementTypes();

// An array's element type. Values are unpacked here, so a type below 8 bits still takes a byte.
class ElementType {
 public:
  // Both factories throw UNIMPLEMENTED for a type that the table lacks.
  static ElementType Named(std::string_view name);
  static ElementType FromPjrt(int pjrt_type);

  std::string_view name() const { return info_->name; }
  int pjrt_type() const { return info_->pjrt_type; }
  int bits() const { return info_->bits; }
  int64_t bytes() const { return (bits() + 7) / 8; }
  bool is_token() const { return bits() == 0; }

  bool operator==(const ElementType&) const = default;

 private:
  explicit ElementType(const ElementTypeInfo& info) : info_(&info) {}

  const ElementTypeInfo* info_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_ELEMENT_TYPE_H_
