#include "xla_plugin/kernels/place.h"

namespace pocketpod::kernels {

int64_t Mesh::devices() const {
  int64_t count = 1;
  for (const auto& [name, size] : axes) count *= size;
  return count;
}

std::string Mesh::Describe(const Place& place) const {
  std::string text;
  if (!place.line.empty()) text += " at " + place.line;
  if (!place.step.empty()) text += " in grid step " + FormatIndex(place.step);
  if (cores_per_device > 1) text += StrCat(" on core ", place.core % cores_per_device);
  if (axes.empty()) return text;
  std::vector<std::string> coordinates;
  int64_t stride = cores();
  for (const auto& [name, size] : axes) {
    stride /= size;
    coordinates.push_back(StrCat(name, "=", place.core / stride % size));
  }
  const char* preposition = cores_per_device > 1 ? " of" : " on";
  return StrCat(text, preposition, " device (", StrJoin(coordinates, ", "), ")");
}

std::string FormatIndex(const std::vector<int64_t>& index) {
  return StrCat("(", StrJoin(index, ", "), ")");
}

}  // namespace pocketpod::kernels
