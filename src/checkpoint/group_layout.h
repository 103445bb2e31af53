// Where a rank's inputs of an integer layer are stored, so that each group's lie together.
//
// Usually they stay in place. A shard that cuts a group gets smaller groups, which repeat a scale.
// GPTQ's `desc_act` scatters each group over the row, so then the columns are sorted by group. And
// where a shard has no multiple of 32 of a group's inputs, they are padded to one.
#pragma once

#include <vector>

namespace fulmen::checkpoint {

struct GroupLayout {
  struct Matrix {
    std::vector<int> places;  ///< The stored column of each input.
    std::vector<int> groups;  ///< The checkpoint's group for each stored one.
  };

  int columns = 0;
  bool is_in_place = true;  ///< Every input is stored at its own index, and there is no padding.
  std::vector<Matrix> matrices = {};
};

/// From the checkpoint's group of each input, for each of some matrices that have as many inputs
/// and are to be stored with one shape.
GroupLayout lay_out_groups(const std::vector<std::vector<int>>& matrices);

}  // namespace fulmen::checkpoint
