#include "engine/speculative/ngram.h"

#include <algorithm>

namespace fulmen::engine {

NgramMatch find_ngram(const Sequence& sequence, int least, int most) {
  const int last = sequence.size() - (sequence.token(sequence.size() - 1) < 0 ? 2 : 1);
  const std::int32_t wanted = sequence.token(last);
  NgramMatch best;
  const auto scan = [&](Tokens part, int offset) {
    const int end = std::min(static_cast<int>(part.size()), last - offset);
    for (int i = end - 1; i >= std::max(last - kFarthestMatch - offset, 0); --i) {
      if (part[i] != wanted) continue;
      const int position = offset + i;
      int length = 1;
      while (length < most && length <= position &&
             sequence.token(position - length) == sequence.token(last - length)) {
        ++length;
      }
      if (length >= least && length > best.length) best = {length, position + 1};
      if (best.length == most) return;
    }
  };
  scan(sequence.generated, static_cast<int>(sequence.prompt.size()));
  if (best.length < most) scan(sequence.prompt, 0);
  return best;
}

std::vector<std::int32_t> continuation(const Sequence& sequence, int next, int count) {
  std::vector<std::int32_t> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = sequence.token(next + i % (sequence.size() - next));
  return tokens;
}

}  // namespace fulmen::engine
