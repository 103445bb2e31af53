#include "fulmen/backend.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include "cpp/ops/host_tensor.h"
#include "fulmen/attention.h"
#include "ops/backend_choice.h"
#include "runtime/cuda/built_code.h"

namespace fulmen::ops_test {
namespace {

using testing::HasSubstr;

/// Starts as a request for an H100 that can be met.
class ChooseBackend : public testing::Test {
 protected:
  Backend chosen() { return ops::choose_backend(request, build, machine).backend; }

  void expect_refusal(Error::Kind kind, const std::string& text) {
    const ops::BackendChoice choice = ops::choose_backend(request, build, machine);
    EXPECT_EQ(choice.backend, Backend::kAuto);
    EXPECT_EQ(choice.kind, kind);
    EXPECT_THAT(choice.problem, HasSubstr(text));
  }

  ops::BackendRequest request{Device::cuda(0), Backend::kAuto, ""};
  runtime::Build build{.cuda = true, .sm90 = true};
  kernels::cuda::Machine machine{.driver_version = 13000,
                                 .toolkit_version = 13020,
                                 .failure = "",
                                 .gpus = {{"NVIDIA H100", 90, 132, 227 << 10, 90},
                                          {"NVIDIA A100", 80, 108, 163 << 10, 80},
                                          {"NVIDIA B200", 100, 148, 227 << 10, 80}}};
};

TEST_F(ChooseBackend, FollowsTheDevice) {
  EXPECT_EQ(chosen(), Backend::kSm90);
  request.device = Device::cpu();
  EXPECT_EQ(chosen(), Backend::kCpu);
}

TEST_F(ChooseBackend, TheCpuNeedsNoCudaAndTakesFloat32) {
  request = {Device::cpu(), Backend::kCpu, ""};
  build = {};
  machine = {};
  EXPECT_EQ(chosen(), Backend::kCpu);
}

TEST_F(ChooseBackend, TheOptionOverridesTheVariable) {
  request.variable = "cpu";
  expect_refusal(Error::Kind::kValue, R"(FULMEN_BACKEND is "cpu", which can't run on cuda:0)");
  request.option = Backend::kSm90;
  EXPECT_EQ(chosen(), Backend::kSm90);
}

TEST_F(ChooseBackend, AnUnknownVariableIsRefused) {
  request.variable = "auto";
  EXPECT_EQ(chosen(), Backend::kSm90);
  request.variable = "hopper";
  expect_refusal(Error::Kind::kValue, R"(FULMEN_BACKEND: backend is "hopper"; expected "auto")");
}

TEST_F(ChooseBackend, ABuildWithoutCudaSaysSo) {
  build = {};
  expect_refusal(Error::Kind::kDevice, "this build of Fulmen has no CUDA kernels");
}

TEST_F(ChooseBackend, AMissingOrOldDriverNamesTheVersionNeeded) {
  machine.driver_version = 12080;
  expect_refusal(Error::Kind::kDevice,
                 "supports CUDA 12.8; this build of Fulmen needs a driver for CUDA 13.0 or newer");
  machine.driver_version = 0;
  expect_refusal(Error::Kind::kDevice,
                 "no NVIDIA driver was found; this build of Fulmen needs a driver for CUDA 13.0");
}

TEST_F(ChooseBackend, EveryGpuTakesSm80) {
  for (const int index : {0, 1, 2}) {
    request = {Device::cuda(index), Backend::kSm80, ""};
    EXPECT_EQ(chosen(), Backend::kSm80);
  }
  request = {Device::cuda(0), Backend::kAuto, "sm80"};
  EXPECT_EQ(chosen(), Backend::kSm80);
}

TEST_F(ChooseBackend, Sm90NeedsHopperItsKernelsAndItsSharedMemory) {
  request = {Device::cuda(2), Backend::kSm90, ""};
  expect_refusal(Error::Kind::kDevice, "needs a Hopper GPU, and the NVIDIA B200 is sm_100");
  request.device = Device::cuda(0);
  machine.gpus[0].shared_bytes = 99 << 10;
  expect_refusal(Error::Kind::kDevice, "than FULMEN_SHARED_KB leaves");
  build.sm90 = false;
  expect_refusal(Error::Kind::kDevice, R"("sm90" was not built)");
  request.option = Backend::kAuto;
  EXPECT_EQ(chosen(), Backend::kSm80);
}

TEST_F(ChooseBackend, AGpuWithoutKernelsIsToldHowToGetThem) {
  machine.gpus[0] = {"Tesla V100", 70, 80, 96 << 10, 0};
  expect_refusal(Error::Kind::kDevice, "CMAKE_CUDA_ARCHITECTURES=70 and a CUDA 12 toolkit");
  machine.gpus[0] = {"Tesla P100", 60, 56, 48 << 10, 0};
  expect_refusal(Error::Kind::kDevice, "the Tesla P100 is sm_60; Fulmen needs sm_70 or newer");
}

int code_for(int architecture, const kernels::cuda::BuiltCode& built) {
  return with_code({"", architecture}, built).code;
}

TEST(Backends, AGpuGetsMachineCodeOfItsOwnGenerationOrElseOlderPtx) {
  EXPECT_EQ(code_for(89, {{80, 86, 90}, {}, {}}), 86);
  EXPECT_EQ(code_for(90, {{80, 90}, {}, {80}}), 90);
  EXPECT_EQ(code_for(120, {{80, 90}, {}, {75, 80}}), 80);
  EXPECT_EQ(code_for(120, {{80, 90}, {}, {}}), 0);
  EXPECT_EQ(code_for(75, {{80, 90}, {}, {80}}), 0);
}

TEST(Backends, CodeForOneArchitectureServesNoOther) {
  EXPECT_EQ(code_for(120, {{}, {100, 120}, {}}), 120);
  EXPECT_EQ(code_for(121, {{}, {100, 120}, {}}), 0);
  EXPECT_EQ(code_for(103, {{}, {100, 120}, {80}}), 80);
  EXPECT_EQ(code_for(121, {{120}, {}, {}}), 120);
}

TEST_F(ChooseBackend, PtxNeedsADriverAsNewAsTheToolkit) {
  for (kernels::cuda::Gpu& gpu : machine.gpus) gpu = with_code(gpu, {{80, 90}, {}, {80}});
  EXPECT_EQ(chosen(), Backend::kSm90);
  request.option = Backend::kSm80;
  expect_refusal(Error::Kind::kDevice, "has only PTX for the NVIDIA H100");
  request = {Device::cuda(1), Backend::kAuto, ""};
  EXPECT_EQ(chosen(), Backend::kSm80);
  request.device = Device::cuda(2);
  expect_refusal(Error::Kind::kDevice,
                 "needs a driver for CUDA 13.2, and the driver supports CUDA 13.0; update it, or "
                 "rebuild Fulmen with CMAKE_CUDA_ARCHITECTURES=100");
  machine.driver_version = 13020;
  EXPECT_EQ(chosen(), Backend::kSm80);
}

TEST_F(ChooseBackend, AGpuThatIsNotListedIsRefused) {
  for (const int index : {-1, 3}) {
    request.device = Device::cuda(index);
    expect_refusal(Error::Kind::kDevice, "there is no such GPU; this process sees 3");
  }
  machine.failure = "counting the GPUs: system not yet initialized";
  expect_refusal(Error::Kind::kDevice, machine.failure);
}

TEST(Backends, NamesGoBothWays) {
  for (const Backend backend : {Backend::kAuto, Backend::kCpu, Backend::kSm80, Backend::kSm90}) {
    EXPECT_EQ(backend_named(name_of(backend)), backend);
  }
  EXPECT_THAT([] { backend_named("SM90"); }, fails_with(Error::Kind::kValue, R"(is "SM90")"));
}

TEST(Backends, TheCpuComesFirst) {
  EXPECT_EQ(built_backends().at(0), Backend::kCpu);
  const std::vector<DeviceInfo> found = devices();
  EXPECT_EQ(found.at(0).device, Device::cpu());
  for (const DeviceInfo& info : found) {
    EXPECT_FALSE(info.description.empty());
    EXPECT_EQ(info.problem.empty(), info.backend != Backend::kAuto);
  }
}

[[noreturn]] void attend_on_the_cpu_with_variable(const char* value) {
  setenv("FULMEN_BACKEND", value, 1);
  const Floats input({1, 1, 1, 1}, 1);
  const Floats out({1, 1, 1, 1});
  try {
    attention(input.view, input.view, input.view, out.view);
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
  }
  std::_Exit(0);
}

// The variable is read once, so this takes a fresh process.
TEST(BackendsDeathTest, TheVariableReachesAttention) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(attend_on_the_cpu_with_variable("sm90"), testing::ExitedWithCode(0),
              "attention: FULMEN_BACKEND is \"sm90\"");
}

}  // namespace
}  // namespace fulmen::ops_test
