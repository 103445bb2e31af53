// How Fulmen reports errors and warnings.
#pragma once

#include <stdexcept>
#include <string>

namespace fulmen {

/// Everything Fulmen throws. The message names the operation, the argument, what came and what is
/// allowed.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kValue,   ///< A shape, size or option is wrong. Python: ValueError.
    kType,    ///< A dtype is wrong. Python: TypeError.
    kDevice,  ///< The GPU, its driver or this build can't do it. Python: RuntimeError.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

using WarningHandler = void (*)(const char* message);

/// Redirects warnings, which go to stderr by default. Null restores the default.
void set_warning_handler(WarningHandler handler);

}  // namespace fulmen
