// A thread takes four columns of a vector. Where vectors are too few to fill the GPU, several
// threads share those columns' parts, and the first adds up what the others found.
#include "kernels/cuda/attention/combine.h"

#include "kernels/cuda/attention/score_mod/head_values.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;

struct CombineArguments {
  const float* parts;
  int count;
  HeadTensor target;
  HeadShape shape;
  int ways_shift = 0;
  // For a softmax.
  const float *references = nullptr, *factors = nullptr;
  RowTensor lse;
  HeadValues sinks;
};

template <bool kSoftmax>
struct Sum {
  float values[kWidth] = {};
  float reference = -kInfinity, weight = 0.0F;

  FULMEN_DEVICE void add(const Sum& other) {
    float own_share = 1.0F, other_share = 1.0F;
    if constexpr (kSoftmax) {
      const float top = fmaxf(reference, other.reference);
      const float shift = top == -kInfinity ? 0.0F : top;
      own_share = fast_exp2((reference - shift) * kLog2E);
      other_share = fast_exp2((other.reference - shift) * kLog2E);
      reference = top;
      weight = fmaf(other.weight, other_share, weight * own_share);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = fmaf(other.values[i], other_share, values[i] * own_share);
    }
  }
};

template <bool kSoftmax>
FULMEN_DEVICE Sum<kSoftmax> load_part(const CombineArguments& arguments, std::int64_t part,
                                      int column) {
  const int dim = arguments.shape.head_dim;
  const float* from = arguments.parts + part * dim + column;
  Sum<kSoftmax> sum;
  if (dim % kWidth == 0) {
    const float4 four = *reinterpret_cast<const float4*>(from);
    sum.values[0] = four.x, sum.values[1] = four.y, sum.values[2] = four.z, sum.values[3] = four.w;
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum.values[i] = column + i < dim ? from[i] : 0.0F;
  }
  if constexpr (kSoftmax) {
    const float factor = arguments.factors[part];
    sum.reference = arguments.references[part];
    sum.weight = factor == 0.0F ? 0.0F : fast_reciprocal(factor);
#pragma unroll
    for (float& value : sum.values) value *= sum.weight;
  }
  return sum;
}

template <bool kSoftmax>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ CombineArguments arguments) {
  pdl_trigger();
  pdl_wait();
  const HeadShape& shape = arguments.shape;
  const int ways = 1 << arguments.ways_shift;
  const int items = kThreads >> arguments.ways_shift;
  const int way = static_cast<int>(threadIdx.x) / items;
  const std::int64_t item = std::int64_t{blockIdx.x} * items + threadIdx.x % items;
  const int chunks = ceil_div(shape.head_dim, kWidth);
  const std::int64_t vector = item / chunks;
  const int column = static_cast<int>(item - vector * chunks) * kWidth;
  const std::int64_t token = vector / shape.heads;
  const auto head = static_cast<int>(vector - token * shape.heads);
  const auto batch = static_cast<int>(token / shape.rows);
  const auto row = static_cast<int>(token - std::int64_t{batch} * shape.rows);

  Sum<kSoftmax> sum;
#pragma unroll 4
  for (int part = way; part < (batch < shape.batch ? arguments.count : 0); part += ways) {
    sum.add(load_part<kSoftmax>(arguments, vector * arguments.count + part, column));
  }
  if (ways > 1) {
    auto& sums = dynamic_shared<Sum<kSoftmax>[kThreads]>();
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (way > 0) return;
#pragma unroll 4
    for (int other = 1; other < ways; ++other) sum.add(sums[threadIdx.x + other * items]);
  }
  if (batch >= shape.batch) return;

  float factor = 1.0F;
  if constexpr (kSoftmax) {
    factor = sum.weight == 0.0F ? 0.0F : fast_reciprocal(sum.weight);
    float lse = sum.reference + fast_log2(sum.weight) * kLn2;
    const HeadValues& sinks = arguments.sinks;
    if (sinks.present()) {
      add_sink(load_float(sinks.data, sinks.dtype, sinks.offset(batch, head)), factor, lse);
    }
    if (column == 0 && arguments.lse.data != nullptr) arguments.lse.at(batch, row, head) = lse;
  }
  const HeadTensor& target = arguments.target;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (column + i >= shape.head_dim) break;
    store_float(target.data, target.dtype,
                target.offset(batch, row, head) + (column + i) * target.dim_stride,
                sum.values[i] * factor);
  }
}

template <bool kSoftmax>
void launch_combine(CombineArguments arguments, const Launch& launch, const char* what) {
  const HeadShape& shape = arguments.shape;
  const std::int64_t items =
      std::int64_t{shape.batch} * shape.rows * shape.heads * ceil_div(shape.head_dim, kWidth);
  if (items == 0) return;
  // A thread has four loads in flight.
  int& shift = arguments.ways_shift;
  while (shift < 5 && 4 << shift < arguments.count &&
         items << shift < 1024 * launch.multiprocessors) {
    ++shift;
  }
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(items << shift, kThreads));
  launch_kernel<combine_kernel<kSoftmax>>(
      arguments, {blocks, kThreads, sizeof(Sum<kSoftmax>[kThreads])}, launch, what);
}

const float* floats_of(const Parts& parts, void* memory) {
  return static_cast<const float*>(parts.target(memory).data);
}

}  // namespace

void add_parts(const Parts& parts, void* memory, const Launch& launch) {
  launch_combine<false>({floats_of(parts, memory), parts.count, parts.tensor, parts.shape}, launch,
                        "attention_backward");
}

void SplitKv::combine(void* memory, const Launch& launch) const {
  if (out_.count == 0) return;
  launch_combine<true>({floats_of(out_, memory), out_.count, out_.tensor, out_.shape, 0,
                        floats_of(references_, memory), floats_of(factors_, memory), lse_, sinks_},
                       launch, "attention");
}

}  // namespace fulmen::kernels::cuda
