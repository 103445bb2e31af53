// Warnings, for calls that work but are slower than they could be.
#pragma once

#include <string>

namespace fulmen {

/// Passes `message` to the handler of set_warning_handler.
void warn(const std::string& message);

}  // namespace fulmen
