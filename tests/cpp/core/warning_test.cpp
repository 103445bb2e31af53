#include "core/warning.h"

#include <gtest/gtest.h>

#include <string>

#include "fulmen/error.h"

namespace fulmen {
namespace {

TEST(Warnings, GoToTheHandlerUntilNullRestoresStderr) {
  static std::string heard;
  heard.clear();
  testing::internal::CaptureStderr();
  set_warning_handler([](const char* message) { heard += message; });
  warn("first");
  set_warning_handler(nullptr);
  warn("second");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "fulmen: warning: second\n");
  EXPECT_EQ(heard, "first");
}

}  // namespace
}  // namespace fulmen
