#include "kernels/cuda/attention/score_mod/mask_blocks.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/numeric.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kCell = 64;

/// The distinct cells of a dense mask.
struct Cells {
  int batch, heads, rows, columns;
  BlockMap map;

  Cells(const AttentionProblem& problem, const ScoreTensor& mask, void* memory)
      : batch(mask.batch_stride != 0 ? problem.batch : 1),
        heads(mask.head_stride != 0 ? problem.heads : 1),
        rows(mask.query_stride != 0 ? ceil_div(problem.q_rows, kCell) : 1),
        columns(ceil_div(problem.k_rows, kCell)) {
    const std::int64_t plane = std::int64_t{rows} * columns;
    map.states = {memory, batch > 1 ? plane * heads : 0, heads > 1 ? plane : 0, columns, 1};
    map.queries = mask.query_stride != 0 ? kCell : kMaxExtent;
    map.keys = kCell;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t count() const {
    return std::int64_t{batch} * heads * rows * columns;
  }
};

struct CellArguments {
  ScoreTensor mask;
  Cells cells;
  int queries, keys;
  bool chunked;  ///< Whether rows can be read 16 bytes at a time.
};

FULMEN_DEVICE std::int64_t first_item() { return blockIdx.x * kWarps + threadIdx.x / 32; }

/// A warp takes one cell at a time.
__global__ void __launch_bounds__(32 * kWarps)
    mask_cells_kernel(const __grid_constant__ CellArguments arguments) {
  pdl_trigger();
  pdl_wait();
  const auto& [mask, cells, queries, keys, chunked] = arguments;
  const int lane = lane_index();
  for (std::int64_t cell = first_item(); cell < cells.count(); cell += gridDim.x * kWarps) {
    const std::int64_t band = cell / cells.columns;
    const auto plane = static_cast<int>(band / cells.rows);
    const int query = static_cast<int>(band % cells.rows) * kCell;
    const int key = static_cast<int>(cell % cells.columns) * kCell;
    const int last_row = min(queries - query, kCell) - 1;
    const auto* start = static_cast<const unsigned char*>(mask.data) +
                        mask.offset(plane / cells.heads, plane % cells.heads, query, key);
    std::uint32_t set = 0, clear = 0;
    if (chunked && key + kCell <= keys) {
#pragma unroll
      for (int row = 0; row < kCell; row += 8) {
        const uint4 words = reinterpret_cast<const uint4*>(start + min(row + lane / 4, last_row) *
                                                                       mask.query_stride)[lane % 4];
        for (const std::uint32_t word : {words.x, words.y, words.z, words.w}) {
          set |= word;
          clear |= (word - 0x01010101U) & ~word & 0x80808080U;
        }
      }
    } else {
      for (int column = lane; column < min(keys - key, kCell); column += 32) {
#pragma unroll 16
        for (int row = 0; row <= last_row; ++row) {
          const unsigned char byte = start[row * mask.query_stride + column * mask.key_stride];
          set |= byte;
          clear |= byte == 0 ? 1 : 0;
        }
      }
    }
    const BlockState state = !any_lane(set != 0)    ? BlockState::kHidden
                             : any_lane(clear != 0) ? BlockState::kPartial
                                                    : BlockState::kFull;
    if (lane == 0) static_cast<BlockState*>(cells.map.states.data)[cell] = state;
  }
}

struct ListArguments {
  AttentionProblem problem;
  StepCut cut;
  BlockMap map;
  bool summarised;  ///< The map was made from the dense mask, which so holds everywhere.
  bool has_dense;
  StepMask partial;  ///< For a step that meets only partial blocks.
  int group;         ///< The heads in a list.
  int batch, heads, lists;
  Plan* plan = nullptr;  ///< For packed sequences, whose tiles are its slots.
  StepLists result;

  ListArguments(const AttentionProblem& attention, const ScoreModParams& mod_params, StepCut steps)
      : problem(attention),
        cut(steps),
        map(mod_params.blocks),
        summarised(!map.states.present()),
        has_dense(mod_params.mask.present()),
        partial(has_dense               ? StepMask::kDense
                : steps_lie_in_blocks() ? StepMask::kBits
                                        : StepMask::kBlocks),
        group(along_keys() ? problem.heads / problem.kv_heads : 1) {
    const ScoreTensor& source = summarised ? mod_params.mask : map.states;
    batch = source.batch_stride != 0 || problem.q_offsets.data != nullptr ? problem.batch : 1;
    heads = source.head_stride != 0 ? problem.heads / group : 1;
    lists = ceil_div(along_keys() ? problem.k_rows : problem.q_rows, cut.tile.rows) * cut.splits;
    if (problem.packed()) {
      batch = 1;
      lists = static_cast<int>(most_tiles(problem, cut.tile)) * cut.splits;
    }
    result.last_list = lists - 1;
    const int most = group * ceil_div(along_keys() ? problem.q_rows : problem.k_rows, cut.step);
    result.tile_rows = cut.tile.rows;
    result.list_stride = 1 + ceil_div(most, cut.splits);
    result.head_stride = heads > 1 ? lists * result.list_stride : 0;
    result.batch_stride = batch > 1 ? result.list_stride * lists * heads : 0;
  }

  [[nodiscard]] bool steps_lie_in_blocks() const {
    return map.queries == kBitsBlock && map.keys == kBitsBlock && !problem.packed() &&
           kBitsBlock % cut.tile.rows == 0 && kBitsBlock % cut.step == 0 &&
           reinterpret_cast<std::uintptr_t>(map.bits) % 16 == 0;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE bool along_keys() const {
    return cut.tile.along == Cut::Along::kKeys;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t count() const {
    return std::int64_t{batch} * heads * lists;
  }
  [[nodiscard]] std::size_t bytes() const {
    return round_up<std::size_t>(count() * result.list_stride * sizeof(MaskStep), 256);
  }
};

constexpr int kHidden = 1, kPartial = 2, kFull = 4;

/// The set of the states among the blocks that these scores touch.
FULMEN_DEVICE int states_in(const ListArguments& arguments, int batch, int head, Range queries,
                            Range keys) {
  const BlockMap& map = arguments.map;
  int found = 0;
  for (int row = queries.begin / map.queries; row * map.queries < queries.end; ++row) {
    for (int column = keys.begin / map.keys; column * map.keys < keys.end; ++column) {
      const BlockState state = map.at(batch, head, row, column);
      found |= state == BlockState::kHidden ? kHidden
               : state == BlockState::kFull || (!arguments.has_dense && map.bits == nullptr)
                   ? kFull
                   : kPartial;
    }
    if ((found & (found - 1)) != 0) break;
  }
  return found;
}

FULMEN_DEVICE Range moved(Range range, int by) { return {range.begin + by, range.end + by}; }

/// A warp makes one list at a time, and each lane looks at one step.
__global__ void __launch_bounds__(32 * kWarps)
    mask_steps_kernel(const __grid_constant__ ListArguments arguments) {
  pdl_trigger();
  pdl_wait();
  const StepCut& cut = arguments.cut;
  const bool along_keys = arguments.along_keys();
  const int lane = lane_index();
  if (blockIdx.x == 0 && threadIdx.x == 0) *arguments.result.counter = 0;
  for (std::int64_t item = first_item(); item < arguments.count(); item += gridDim.x * kWarps) {
    const auto list = static_cast<int>(item % arguments.lists);
    const auto plane = static_cast<int>(item / arguments.lists);
    const int batch = plane / arguments.heads;
    Sequence sequence;
    int number = list / cut.splits;
    if (Plan* plan = arguments.plan) {
      if (number >= plan->slots) continue;
      const PlanSlot& slot = plan->table()[number];
      sequence = slot.sequence;
      number -= slot.first_slot;
      if (item == slot.first_slot * cut.splits) arguments.result.first_lists[slot.index] = list;
    } else {
      sequence = sequence_at(arguments.problem, batch);
    }
    const int start = number * cut.tile.rows;
    const Range tile{start,
                     min(start + cut.tile.rows, along_keys ? sequence.k_len : sequence.q_len)};
    const Range met =
        along_keys ? sequence.queries_seeing_any(tile) : sequence.keys_seen_by_any(tile);
    const int lowest = met.begin / cut.step;
    const int blocks = met.empty() ? 0 : ceil_div(met.end, cut.step) - lowest;
    const int share = ceil_div(blocks * arguments.group, cut.splits);
    const int begin = list % cut.splits * share;
    const int end = min(begin + share, blocks * arguments.group);

    MaskStep* entries = arguments.result.entries + item * arguments.result.list_stride;
    int count = 0;
    unsigned kept = 0;
    for (int i = begin + lane; i - lane < end; i += 32) {
      int found = kHidden;
      int first = 0, head = 0, place = 0;
      if (i < end) {
        head = i / blocks, place = i % blocks;
        first = (lowest + (along_keys ? place : blocks - 1 - place)) * cut.step;
        const Range own{first, min(first + cut.step, along_keys ? sequence.q_len : sequence.k_len)};
        found = states_in(arguments, batch, plane % arguments.heads * arguments.group + head,
                          moved(along_keys ? own : tile, sequence.q_start),
                          moved(along_keys ? tile : own, sequence.k_start));
      }
      const unsigned last_kept = kept >> 31;
      kept = __ballot_sync(kWholeWarp, found != kHidden);
      const unsigned runs_on =
          __ballot_sync(kWholeWarp, found == kFull && place > 0) & (kept << 1 | last_kept);
      if (found != kHidden) {
        const StepMask mask = found == kFull         ? StepMask::kNone
                              : arguments.summarised ? StepMask::kDense
                              : found == kPartial    ? arguments.partial
                                                     : StepMask::kBlocks;
        entries[1 + count + __popc(kept & ((1U << lane) - 1))] =
            MaskStep::of(first, head, __clz(__brev(~(runs_on >> lane))), mask);
      }
      count += __popc(kept);
    }
    if (lane == 0) entries[0] = {count, 0};
  }
}

Grid grid_for(std::int64_t items, const Launch& launch) {
  const auto blocks = ceil_div<std::int64_t>(items, kWarps);
  return {static_cast<int>(clamped<std::int64_t>(blocks, 1, 16 * launch.multiprocessors)),
          32 * kWarps};
}

std::size_t plan_room(const AttentionProblem& problem, const ScoreModParams& mod_params, Cut cut) {
  return may_plan(problem, mod_params) ? round_up<std::size_t>(plan_bytes(problem, cut), 256) : 0;
}

/// For the counter, and then each packed sequence's first list.
std::size_t header_bytes(const AttentionProblem& problem) {
  return round_up<std::size_t>(sizeof(int) * (1 + (problem.packed() ? sequence_count(problem) : 0)),
                               256);
}

}  // namespace

std::size_t order_bytes(const AttentionProblem& problem, const ScoreModParams& mod_params,
                        StepCut cut) {
  const std::size_t plan = plan_room(problem, mod_params, cut.tile);
  if (!mod_params.has_mask()) return plan;
  const ListArguments lists(problem, mod_params, cut);
  const std::size_t cells = lists.summarised ? Cells(problem, mod_params.mask, nullptr).count() : 0;
  return plan + header_bytes(problem) + lists.bytes() + round_up<std::size_t>(cells, 256);
}

StepLists make_step_lists(const AttentionProblem& problem, const ScoreModParams& mod_params,
                          StepCut cut, void* memory, const Launch& launch) {
  if (!mod_params.has_mask()) return {};
  ListArguments lists(problem, mod_params, cut);
  char* header = static_cast<char*>(memory) + plan_room(problem, mod_params, cut.tile);
  char* entries = header + header_bytes(problem);
  lists.result.counter = reinterpret_cast<int*>(header);
  lists.result.entries = reinterpret_cast<MaskStep*>(entries);
  if (problem.packed()) {
    lists.plan = static_cast<Plan*>(memory);
    lists.result.first_lists = lists.result.counter + 1;
  }
  if (lists.summarised) {
    const ScoreTensor& mask = mod_params.mask;
    const Cells cells(problem, mask, entries + lists.bytes());
    const bool chunked = mask.key_stride == 1 &&
                         reinterpret_cast<std::uintptr_t>(mask.data) % 16 == 0 &&
                         (mask.batch_stride | mask.head_stride | mask.query_stride) % 16 == 0;
    const int queries = mask.query_stride != 0 ? problem.q_rows : 1;
    launch_kernel<mask_cells_kernel>(CellArguments{mask, cells, queries, problem.k_rows, chunked},
                                     grid_for(cells.count(), launch), launch, "attention");
    lists.map = cells.map;
  }
  launch_kernel<mask_steps_kernel>(lists, grid_for(lists.count(), launch), launch, "attention");
  return lists.result;
}

}  // namespace fulmen::kernels::cuda
