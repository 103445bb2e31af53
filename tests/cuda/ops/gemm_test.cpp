// Every plan that the planner considers, against the CPU. The numbers are small integers, so every
// order of summation gives the same result, and a single lost or doubled K tile shows.
#include "fulmen/gemm.h"

#include <cmath>

#include "cuda/ops/on_gpu.h"
#include "kernels/cpu/cpu.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/run.h"

namespace fulmen::ops_test {
namespace {

using kernels::GemmParams;

Twin converted(const Floats& numbers, DType dtype) {
  const std::int64_t rows = numbers.view.shape[0];
  const std::int64_t columns = numbers.view.shape[1];
  const runtime::Tensor result(dtype, {rows, columns}, Device::cpu());
  kernels::cpu::copy({static_cast<int>(rows), static_cast<int>(columns),
                      ops::matrix_of(numbers.view), ops::matrix_of(result.view())},
                     1);
  return Twin(result.view());
}

Twin integers(std::int64_t rows, std::int64_t columns, DType dtype, unsigned seed) {
  Floats numbers({rows, columns}, seed);
  for (float& value : numbers.values) value = std::round(value);
  return converted(numbers, dtype);
}

/// An operand [rows, K], stored either way.
struct Operand {
  Twin memory;
  bool transposed;

  Operand(int rows, int k, DType dtype, bool is_transposed, unsigned seed)
      : memory(is_transposed ? integers(k, rows, dtype, seed) : integers(rows, k, dtype, seed)),
        transposed(is_transposed) {}

  [[nodiscard]] kernels::Matrix on(int side) const {
    kernels::Matrix matrix = ops::matrix_of(memory[side]);
    if (transposed) std::swap(matrix.row_stride, matrix.column_stride);
    return matrix;
  }
};

class GemmPlans : public OnGpu {
 protected:
  /// params_on(side) has everything but `out`. A device of few multiprocessors makes a small
  /// problem take several waves, with a ragged last one.
  template <typename ParamsOn>
  static void check_every_plan(const ParamsOn& params_on, DType dtype = DType::kFloat32,
                               float tolerance = 0) {
    GemmParams params = params_on(kCpu);
    const Floats nans({params.batch * params.m, params.out_columns()});
    const Twin out = converted(nans, dtype);
    const auto with_out = [&](int side) {
      params = params_on(side);
      params.out = ops::matrix_of(out[side]);
      if (params.batch > 1) params.out.batch_stride = params.m * params.out.row_stride;
    };
    with_out(kCpu);
    kernels::cpu::gemm(params, 1);
    const std::vector<float> expected = floats_of(out[kCpu]);

    with_out(kGpu);
    const ops::Checks check("gemm", {"out", out[kGpu]});
    const Context context;
    const ops::GpuCall call(check, context);
    const kernels::cuda::Launch& launch = call.launch();
    for (const bool sm90 : {false, true}) {
      if (sm90 && devices()[1].backend != Backend::kSm90) continue;
      const ops::GemmDevice device{sm90, 7, launch.architecture, launch.shared_bytes};
      for (const auto& [plan, cycles] : ops::gemm_candidates(params, device)) {
        SCOPED_TRACE(testing::Message()
                     << "kernel " << static_cast<int>(plan.kernel) << ", tile " << plan.tile_m
                     << " x " << plan.tile_n << ", " << plan.splits << " splits");
        const Twin workspace(
            Floats({static_cast<std::int64_t>(plan.workspace_bytes / 4 + 1)}).view);
        // The second run finds the workspace as the first left it.
        for (int run = 0; run < (plan.workspace_bytes > 0 ? 2 : 1); ++run) {
          ops::copy(nans.view, out[kGpu], {});
          ops::launch_gemm(params, plan, workspace[kGpu].data, launch);
          const std::vector<float> ours = floats_of(out[kGpu]);
          for (std::size_t i = 0; i < ours.size(); ++i) {
            if (std::abs(ours[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i])))
              continue;
            FAIL() << "element " << i << " is " << ours[i] << "; expected " << expected[i];
          }
        }
      }
    }
  }

  static GemmParams dense(int m, int n, int k, const Operand& a, const Operand& b, int side) {
    GemmParams params;
    params.m = m;
    params.n = n;
    params.k = k;
    params.a = a.on(side);
    params.b = b.on(side);
    params.allow_tf32 = true;
    return params;
  }
};

TEST_F(GemmPlans, AgreeOnEveryLayout) {
  for (const int layout : {0, 1, 2, 3}) {
    for (const int m : {8, 216}) {
      SCOPED_TRACE(testing::Message() << "layout " << layout << ", " << m << " rows");
      const Operand a(m, 1560, DType::kBFloat16, layout / 2 == 1, 1);
      const Operand b(328, 1560, DType::kBFloat16, layout % 2 == 1, 2);
      check_every_plan([&](int side) { return dense(m, 328, 1560, a, b, side); });
    }
  }
}

TEST_F(GemmPlans, AgreeOnEveryDtype) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3, DType::kInt8}) {
    SCOPED_TRACE(name_of(dtype));
    const Operand a(90, 3216, dtype, false, 1);
    const Operand b(264, 3216, dtype, false, 2);
    check_every_plan([&](int side) { return dense(90, 264, 3216, a, b, side); });
  }
}

TEST_F(GemmPlans, AgreeWithScalesAlongK) {
  const Twin a_scales = integers(90, 26, DType::kFloat32, 3);
  const Twin b_scales = integers(3, 26, DType::kFloat32, 4);
  for (const DType dtype : {DType::kFloat8E4M3, DType::kInt8}) {
    const Operand a(90, 3216, dtype, false, 1);
    const Operand b(264, 3216, dtype, false, 2);
    check_every_plan([&](int side) {
      GemmParams params = dense(90, 264, 3216, a, b, side);
      params.a_scale = {static_cast<const float*>(a_scales[side].data), 1, 0, 26, 1};
      params.b_scale = {static_cast<const float*>(b_scales[side].data), 1, 0, 26, 1, true};
      return params;
    });
  }
}

TEST_F(GemmPlans, AgreeOnTheEpilogue) {
  using kernels::Activation;
  const Operand a(150, 1560, DType::kBFloat16, false, 1);
  const Operand b(400, 1560, DType::kBFloat16, false, 2);
  const Twin bias = integers(1, 400, DType::kFloat32, 3);
  const Twin c = integers(150, 400, DType::kBFloat16, 4);
  for (const Activation activation : {Activation::kNone, Activation::kSwiglu, Activation::kGeglu}) {
    const auto params_on = [&](int side) {
      GemmParams params = dense(150, 400, 1560, a, b, side);
      params.alpha = 0x1p-5F;
      params.bias = ops::matrix_of(bias[side]);
      params.activation = activation;
      params.beta = 2;
      params.c = ops::matrix_of(c[side]);
      return params;
    };
    check_every_plan(params_on, DType::kFloat32, activation == Activation::kNone ? 0 : 1e-5F);
  }
}

TEST_F(GemmPlans, AgreeOnResultsThatTmaStores) {
  const Twin bias = integers(1, 200, DType::kFloat32, 3);
  const Twin scales = integers(1, 200, DType::kFloat32, 4);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3}) {
    const bool is_fp8 = dtype == DType::kFloat8E4M3;
    for (const int layout : {0, 1, 3}) {
      for (const int m : {104, 440, 712}) {
        if (layout > 0 && dtype != DType::kBFloat16) continue;
        SCOPED_TRACE(testing::Message() << name_of(dtype) << ", layout " << layout << ", " << m);
        const Operand a(m, 816, dtype, layout / 2 == 1, 1);
        const Operand b(200, 816, dtype, layout % 2 == 1, 2);
        const auto params_on = [&](int side) {
          GemmParams params = dense(m, 200, 816, a, b, side);
          if (is_fp8) params.a_scale.value = 0.5F;
          if (m != 440) return params;
          params.alpha = 2;
          params.bias = ops::matrix_of(bias[side]);
          if (is_fp8) params.b_scale = {static_cast<const float*>(scales[side].data), 1, 0, 1};
          return params;
        };
        check_every_plan(params_on, is_fp8 ? DType::kBFloat16 : dtype);
      }
    }
  }
}

TEST_F(GemmPlans, AgreeOnGroupsAlongM) {
  std::vector<std::int32_t> ends{0, 5, 5, 133, 197, 500};
  const Twin m_ends(view_of(ends));
  const Twin a_scales = integers(510, 1, DType::kFloat32, 3);
  const Twin b_scales = integers(6 * 3, 3, DType::kFloat32, 4);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat8E4M3}) {
    const Operand a(510, 336, dtype, false, 1);
    const Operand b(6 * 264, 336, dtype, false, 2);
    for (const int k_stride : {0, 1}) {
      const auto params_on = [&](int side) {
        GemmParams params = dense(510, 264, 336, a, b, side);
        params.groups = 6;
        params.ends = {static_cast<const std::int32_t*>(m_ends[side].data)};
        params.b.batch_stride = 264 * 336;
        if (dtype != DType::kFloat8E4M3) return params;
        params.a_scale = {static_cast<const float*>(a_scales[side].data), 1, 0, 1};
        params.b_scale = {static_cast<const float*>(b_scales[side].data), 1, 9, 3, k_stride, true};
        return params;
      };
      check_every_plan(params_on, DType::kBFloat16);
    }
  }
}

TEST_F(GemmPlans, AgreeOnGroupsAlongK) {
  std::vector<std::int32_t> ends{0, 5, 5, 133, 197, 300};
  const Twin k_ends(view_of(ends));
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const Operand a(72, 310, dtype, true, 1);
    const Operand b(264, 310, dtype, true, 2);
    check_every_plan([&](int side) {
      GemmParams params = dense(72, 264, 310, a, b, side);
      params.batch = static_cast<int>(ends.size());
      params.k_ends = {static_cast<const std::int32_t*>(k_ends[side].data)};
      return params;
    });
  }
}

}  // namespace
}  // namespace fulmen::ops_test
