#include "core/warning.h"

#include <atomic>
#include <cstdio>

#include "fulmen/error.h"

namespace fulmen {
namespace {

void print_to_stderr(const char* message) {
  static_cast<void>(std::fprintf(stderr, "fulmen: warning: %s\n", message));
}

std::atomic<WarningHandler>& current_handler() {
  static std::atomic<WarningHandler> handler{print_to_stderr};
  return handler;
}

}  // namespace

void set_warning_handler(WarningHandler handler) {
  current_handler().store(handler != nullptr ? handler : print_to_stderr);
}

void warn(const std::string& message) { current_handler().load()(message.c_str()); }

}  // namespace fulmen
