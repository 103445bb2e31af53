// The gated delta rule on the tensor cores, 64 tokens at a time.
//
// In a chunk, let S be the state at its start, G the running sum of g, and q and k normalised. The
// residuals r = v - (what the state holds for k) solve a triangular system, and give the rest:
//
//   N[i, j] = exp(G_i - G_j) beta_j k_i.k_j  for j < i      R   = (I + N)^-1 (V - exp(G) K S)
//   P[i, j] = exp(G_i - G_j) beta_j q_i.k_j  for j <= i     Out = exp(G) Q S + P R
//                                                           S'  = exp(G_end) S + K^T W R
//
// where W = beta exp(G_end - G). No exponent is positive, so strong decay overflows nothing.
//
//   prepare.cu           all chunks at once: (I + N)^-1 and P, which don't depend on S
//   scan.cu              chunk after chunk: S and the output; or backwards, S's gradient and dv
//   input_gradients.cu   all chunks at once: dq, dk, dg and dbeta
//
// Products take q and k as they came. Their norms go into the fp32 factors of rows and columns.
#pragma once

#include <cstdint>

#include "kernels/cuda/linear_attention/chunks.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda::chunked {

/// Narrower keys are padded with zeros.
inline constexpr int kKeyDim = 128;
/// The value dim is a multiple of this.
inline constexpr int kSliceColumns = 32;
/// What the largest of the kernels needs.
inline constexpr int kSharedBytes = 96 << 10;

/// Runs of 16 tokens in a chunk.
inline constexpr int kSlabs = kChunkRows / 16;

/// 16 x 16 elements of 16 bits, as four 8 x 8 matrices in the order of an accumulator's pairs: the
/// left half from top to bottom, and then the right.
struct alignas(16) Block {
  std::uint32_t words[128];
};

/// The blocks on and below the diagonal of a matrix of tokens by tokens.
struct Triangle {
  Block blocks[kSlabs * (kSlabs + 1) / 2];

  FULMEN_HOST_DEVICE Block& at(int row, int column) { return blocks[row * (row + 1) / 2 + column]; }
};

/// What the scan needs of one head of one chunk.
struct ScanTerms {
  Triangle inverse;
  Triangle scores;
  /// For each token, with the norms in them: -exp(G), exp(G) scale, and W.
  float key_reads[kChunkRows];
  float query_reads[kChunkRows];
  float writes[kChunkRows];
  float decay;  ///< exp(G_end)
};

/// What the gradients need of it.
struct alignas(16) GradientTerms {
  float log2_decays[kChunkRows];  ///< G, in base 2.
  float betas[kChunkRows];
  float q_factors[kChunkRows];  ///< They normalise.
  float k_factors[kChunkRows];
};

/// 16 columns of a state, transposed.
struct StateSlab {
  Block blocks[kKeyDim / 16];
};

/// The workspace. Arrays are [chunk, head], and states have a further axis of slabs.
struct Work {
  int shortest = 0;    ///< Shorter sequences are left alone.
  int scan_warps = 0;  ///< How many of a block's have columns. The scan's launch sets it.
  ScanTerms* scan_terms = nullptr;
  // The rest is for the backward pass.
  GradientTerms* gradient_terms = nullptr;
  StateSlab* states = nullptr;   ///< At each chunk's start.
  StateSlab* dstates = nullptr;  ///< The gradient of that at its end.
  HeadTensor residuals = {};     ///< Like v.
};

template <typename Params>
struct Arguments : Params {
  Work work;
};

void prepare(const Arguments<DeltaProblem>& arguments, const Launch& launch);
void scan(const Arguments<DeltaForwardParams>& arguments, const Launch& launch);
/// Writes dv, dinitial, and the states and residuals of the workspace.
void scan_both_ways(const Arguments<DeltaBackwardParams>& arguments, const Launch& launch);
void gradients(const Arguments<DeltaBackwardParams>& arguments, const Launch& launch);

}  // namespace fulmen::kernels::cuda::chunked
