// Throws what C++ catches as std::invalid_argument, and Python as ValueError.
#pragma once

#include <string>

namespace specops {

[[noreturn]] void throw_invalid_argument(const std::string& message);

}  // namespace specops
