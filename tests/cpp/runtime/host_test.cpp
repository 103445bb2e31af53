#include "runtime/host.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "runtime/cuda/memory.h"

namespace fulmen::runtime {
namespace {

/// A made-up proc/ and sys/, on a system with 1,024,000 bytes available.
class Host : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemFree: 10 kB\nMemAvailable: 1000 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const char* text) const {
    std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
    std::ofstream(root + name) << text;
  }
  void set(const std::string& name, const char* text) const {
    write("sys/fs/cgroup/" + name, text);
  }

  const std::string root = testing::TempDir() + "fulmen-host-" + std::to_string(getpid()) + "/";
};

TEST_F(Host, WithoutLimitsHasWhatTheSystemHas) {
  write("proc/self/cgroup", "2:cpu,cpuacct:/\n1:memory:/\n0::/job\n");
  set("job/memory.max", "max\n");
  set("job/cpu.max", "max 100000\n");
  set("cpu/cpu.cfs_quota_us", "-1\n");
  set("cpu/cpu.cfs_period_us", "100000\n");
  set("memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(free_host_memory(root), 1'024'000);
  EXPECT_EQ(cpu_quota(root), std::nullopt);
}

TEST_F(Host, TheTightestOfNestedGroupsCounts) {
  write("proc/self/cgroup", "0::/slurm/job:7/task\n");
  set("slurm/job:7/task/memory.max", "9000\n");
  set("slurm/job:7/task/cpu.max", "800000 100000\n");
  set("slurm/job:7/memory.max", "10000\n");
  set("slurm/job:7/memory.stat", "anon 3000\nfile 6000\nshmem 500\n");
  set("slurm/cpu.max", "250000 100000\n");
  set("slurm/other/memory.max", "1\n");
  EXPECT_EQ(free_host_memory(root), 6500);
  EXPECT_EQ(cpu_quota(root), 3);
  set("slurm/memory.high", "4000\n");
  EXPECT_EQ(free_host_memory(root), 4000);
  set("slurm/memory.stat", "anon 4100\n");
  EXPECT_EQ(free_host_memory(root), 0);
  EXPECT_EQ(available_memory(root), 1'024'000);
}

TEST_F(Host, TheFirstVersionHasATreeForEachController) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpuacct,cpu:/a\n3:memory:/b/c\n0::/\n");
  set("cpu/a/cpu.cfs_quota_us", "50000\n");
  set("cpu/a/cpu.cfs_period_us", "100000\n");
  set("memory/b/memory.limit_in_bytes", "8000\n");
  set("memory/b/memory.stat", "rss 1\ntotal_cache 5000\ntotal_rss 2000\n");
  EXPECT_EQ(free_host_memory(root), 6000);
  EXPECT_EQ(cpu_quota(root), 1);
}

TEST_F(Host, AContainerMayMountItsOwnGroupAsTheRoot) {
  write("proc/self/cgroup", "0::/docker/3f2a\n");
  set("memory.max", "7000\n");
  set("cpu.max", "400000 100000\n");
  EXPECT_EQ(free_host_memory(root), 7000);
  EXPECT_EQ(cpu_quota(root), 4);
}

TEST(GpuMemory, CachedFilesCountAsFreeOnlyIfItIsUnified) {
  using kernels::cuda::MemoryInfo;
  EXPECT_EQ((MemoryInfo{10, 120, false}.usable(100)), 10);
  EXPECT_EQ((MemoryInfo{10, 120, true}.usable(100)), 100);
  EXPECT_EQ((MemoryInfo{10, 120, true}.usable(128)), 120);
}

}  // namespace
}  // namespace fulmen::runtime
