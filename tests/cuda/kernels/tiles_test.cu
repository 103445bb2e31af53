// The Hopper tile vocabulary, on small integers, where every result is exact.
#include <gtest/gtest.h>

#include <random>

#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tma.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {
namespace {

using Half = __nv_bfloat16;

/// A matrix that both the host and the GPU can reach, of integers from -2 to 2.
template <typename T>
class Matrix {
 public:
  Matrix(int rows, int columns, unsigned seed) : rows_(rows), columns_(columns) {
    EXPECT_EQ(cudaMallocHost(&data_, sizeof(T) * rows * columns), cudaSuccess);
    std::mt19937 random(seed);
    for (int i = 0; i < rows * columns; ++i) data_[i] = static_cast<float>(random() % 5) - 2.0F;
  }
  ~Matrix() { cudaFreeHost(data_); }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;

  float operator()(int row, int column) const { return data_[row * columns_ + column]; }
  HeadTensor tensor() const {
    return {data_, 0, columns_, 0, 1, sizeof(T) == 2 ? DType::kBFloat16 : DType::kFloat32};
  }
  /// A packed matrix claims far more rows than it has, so a map that strays by them faults.
  CUtensorMap map(int box_rows, bool packed = false) const {
    return make_tensor_map(tensor(), {1, packed ? kMaxExtent : rows_, 1, columns_}, packed,
                           {box_rows, panel_columns(columns_)});
  }

 private:
  T* data_ = nullptr;
  int rows_, columns_;
};

class Tiles : public ::testing::Test {
 protected:
  void SetUp() override {
    int major = 0;
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess ||
        major != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
  }

  template <auto kKernel, typename Arguments>
  static void run(const Arguments& arguments) {
    launch_kernel<kKernel>(arguments, {1, kWarpgroup, kSharedMemoryLimit}, {}, "a test");
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }
};

/// Loads both tiles, as the whole block.
template <typename Left, typename Right>
struct Loaded {
  Left left;
  Right right;
  Barrier barrier;

  __device__ void load(const CUtensorMap& left_map, const CUtensorMap& right_map, MapPlace place) {
    if (threadIdx.x == 0) barrier.init(1);
    publish_barriers(false);
    if (threadIdx.x == 0) {
      barrier.arrive_expecting(Left::kBytes + Right::kBytes);
      load_tile(left, left_map, place, barrier, Reuse::kNone);
      load_tile(right, right_map, place, barrier, Reuse::kNormal);
    }
    __syncwarp();
    barrier.wait(0);
  }
};

enum class Left { kRows, kColumns, kRegisters };

struct GemmArguments {
  CUtensorMap left, right;
  cuda::RowSink result;
};

template <int kWidth, int kDepth, Left kLeft, bool kTransposeRight>
__global__ void gemm_kernel(const __grid_constant__ GemmArguments arguments) {
  using LeftTile = std::conditional_t<kLeft == Left::kColumns, SharedTile<Half, kDepth, 64>,
                                      SharedTile<Half, 64, kDepth>>;
  using RightTile = std::conditional_t<kTransposeRight, SharedTile<Half, kDepth, kWidth>,
                                       SharedTile<Half, kWidth, kDepth>>;
  auto& shared = dynamic_shared<Loaded<LeftTile, RightTile>>();
  shared.load(arguments.left, arguments.right, {});
  const int row = static_cast<int>(threadIdx.x / 32 * 16);
  const Factor<RightTile, kTransposeRight> right(shared.right, 0, 0);
  Accumulator<kWidth> result;
  if constexpr (kLeft == Left::kRegisters) {
    Operand<Half, kDepth> left;
    shared.left.read(row, left);
    wgmma_fence(result, left);
    multiply(result, left, right, Sum::kReplace);
  } else {
    wgmma_fence(result);
    multiply(result, Factor<LeftTile, kLeft == Left::kColumns>(shared.left, 0, 0), right,
             Sum::kReplace);
  }
  wgmma_commit();
  wgmma_wait<0>(result);
  cuda::store_rows<Half>(result, arguments.result, {0, row, 0, 16});
}

class Products : public Tiles {
 protected:
  template <int kWidth, int kDepth, Left kLeft, bool kTransposeRight>
  static void expect_exact() {
    constexpr bool kTransposeLeft = kLeft == Left::kColumns;
    const Matrix<Half> left(kTransposeLeft ? kDepth : 64, kTransposeLeft ? 64 : kDepth, 1);
    const Matrix<Half> right(kTransposeRight ? kDepth : kWidth, kTransposeRight ? kWidth : kDepth,
                             2);
    const Matrix<float> result(64, kWidth, 3);
    run<gemm_kernel<kWidth, kDepth, kLeft, kTransposeRight>>(
        GemmArguments{left.map(kTransposeLeft ? kDepth : 64),
                      right.map(kTransposeRight ? kDepth : kWidth),
                      {result.tensor(), kWidth}});
    for (int row = 0; row < 64; ++row) {
      for (int column = 0; column < kWidth; ++column) {
        float sum = 0.0F;
        for (int i = 0; i < kDepth; ++i) {
          sum += (kTransposeLeft ? left(i, row) : left(row, i)) *
                 (kTransposeRight ? right(i, column) : right(column, i));
        }
        ASSERT_EQ(result(row, column), sum) << "row " << row << ", column " << column;
      }
    }
  }
};

TEST_F(Products, RowsByRows) { expect_exact<80, 256, Left::kRows, false>(); }
TEST_F(Products, RowsByRowsInNarrowPanels) { expect_exact<128, 96, Left::kRows, false>(); }
TEST_F(Products, RegistersByRows) { expect_exact<128, 128, Left::kRegisters, false>(); }
TEST_F(Products, RegistersByColumns) { expect_exact<256, 80, Left::kRegisters, true>(); }
TEST_F(Products, RegistersByNarrowColumns) { expect_exact<96, 32, Left::kRegisters, true>(); }
TEST_F(Products, ColumnsByColumns) { expect_exact<64, 128, Left::kColumns, true>(); }

struct CopyArguments {
  CUtensorMap source, target;
  MapPlace place;
  cuda::RowSink seen;
};

/// Copies 64 rows by way of registers, and shows in `seen` what TMA loaded.
__global__ void copy_kernel(const __grid_constant__ CopyArguments arguments) {
  using Tile = SharedTile<Half, 64, 128>;
  auto& shared = dynamic_shared<Loaded<Tile, Tile>>();
  shared.load(arguments.source, arguments.target, arguments.place);
  const int row = static_cast<int>(threadIdx.x / 32 * 16);
  Operand<Half, 128> held;
  shared.left.read(row, held);
  shared.right.write(row, 0, held);
  fence_shared_for_async();
  __syncthreads();
  if (threadIdx.x == 0)
    store_tile(shared.right, arguments.target, arguments.place, 0, Reuse::kNone);
  wait_stores_read();

  Accumulator<128> seen;
#pragma unroll
  for (int i = 0; i < held.kSize; ++i) {
    const float2 pair = cuda::unpack_pair<Half>(held.pairs[i]);
    seen[2 * i] = pair.x;
    seen[2 * i + 1] = pair.y;
  }
  cuda::store_rows<Half>(seen, arguments.seen, {0, row, 0, 16});
}

TEST_F(Tiles, TmaStopsAtTheEndOfAPackedSequence) {
  constexpr int kRows = 200;
  const Sequence sequence{.q_start = 31, .q_len = 45};
  const std::int32_t offsets[] = {31, 76};
  const AttentionProblem problem{.q_rows = kMaxExtent, .cu_seqlens_q = {offsets}};
  const Matrix<Half> source(kRows, 128, 1), target(kRows, 128, 2), before(kRows, 128, 2);
  const Matrix<Half> seen(64, 128, 3);
  run<copy_kernel>(CopyArguments{source.map(64, true),
                                 target.map(64, true),
                                 query_place(problem, sequence, 0),
                                 {seen.tensor(), 128}});
  for (int column = 0; column < 128; ++column) {
    for (int row = 0; row < 64; ++row) {
      ASSERT_EQ(seen(row, column), row < 45 ? source(31 + row, column) : 0.0F) << "row " << row;
    }
    for (int row = 0; row < kRows; ++row) {
      ASSERT_EQ(target(row, column), (row >= 31 && row < 76 ? source : before)(row, column))
          << "row " << row;
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels::sm90
