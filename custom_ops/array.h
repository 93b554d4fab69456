// A view of a row-major array, and the exception that the solvers throw on invalid input.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace agriseg {

using Shape = std::vector<int64_t>;

template <class T>
struct Array {
  T* data = nullptr;
  Shape shape;
};

inline int64_t CountElements(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

// Formats a shape like a Python tuple.
inline std::string FormatShape(const Shape& shape) {
  std::string text = "(";
  for (size_t axis = 0; axis < shape.size(); ++axis) text += (axis ? ", " : "") + std::to_string(shape[axis]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

// Throws std::invalid_argument with the parts joined as its message.
template <class... Parts>
[[noreturn]] void ThrowInvalidArgument(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace agriseg
