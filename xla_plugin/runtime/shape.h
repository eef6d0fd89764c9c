#ifndef XLA_PLUGIN_RUNTIME_SHAPE_H_
#define XLA_PLUGIN_RUNTIME_SHAPE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pocketpod {

// An array's element type. Values are unpacked here, so a type below 8 bits still takes a byte.
class ElementType {
 public:
  // `name` is XLA's, such as "bf16" or "token".
  static ElementType Named(std::string_view name);

  std::string_view name() const { return name_; }
  int bits() const { return bits_; }
  int64_t bytes() const { return (bits_ + 7) / 8; }
  bool is_token() const { return bits_ == 0; }

  bool operator==(const ElementType&) const = default;

 private:
  ElementType(std::string_view name, int bits) : name_(name), bits_(bits) {}

  std::string_view name_;
  int bits_;
};

// Distances in bytes between neighbours along each dimension.
using Strides = std::vector<int64_t>;

// The type, the dimensions and the layout of one device's array.
class Shape {
 public:
  // An empty `minor_to_major` means row-major.
  Shape(ElementType type, std::vector<int64_t> dims, std::vector<int64_t> minor_to_major = {});

  ElementType type() const { return type_; }
  std::span<const int64_t> dims() const { return dims_; }
  std::span<const int64_t> minor_to_major() const { return minor_to_major_; }

  // The array's size in this process, and on the chip, which packs small types and pads.
  int64_t bytes() const { return elements_ * type_.bytes(); }
  int64_t bytes_on_chip() const { return bytes_on_chip_; }

  // The strides of a dense array in this layout.
  Strides strides() const;

  // Whether the two differ at most in layout.
  bool Matches(const Shape& other) const { return type_ == other.type_ && dims_ == other.dims_; }

  Shape WithLayout(std::vector<int64_t> minor_to_major = {}) const;

  // As in "f32[8,128]".
  std::string ToString() const;

  bool operator==(const Shape&) const = default;

 private:
  ElementType type_;
  std::vector<int64_t> dims_;
  std::vector<int64_t> minor_to_major_;
  int64_t elements_ = 1;
  int64_t bytes_on_chip_ = 0;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_SHAPE_H_
