#include <cmath>

#include "cpp/checkpoint/folder.h"
#include "fulmen/engine.h"

namespace fulmen::checkpoint_test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Upkeep : public testing::Test {
 protected:
  Upkeep() {
    folder_.write("config.json", R"({"model_type": "llama", "hidden_size": 16, "vocab_size": 8,
        "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2})");
    EngineOptions options;
    options.device = Device::cpu();
    options.dummy_weights = true;
    options.num_gpu_blocks_override = 2;
    engine_.emplace(folder_.path(), options);
  }

  /// Of the first token that it chooses.
  float logprob() {
    SamplingParams params;
    params.max_tokens = 1;
    params.temperature = 0;
    params.logprobs = 0;
    engine_->add(std::vector{1, 2}, params);
    return engine_->step().at(0).logprobs.value().logprob;
  }

  Folder folder_;
  std::optional<Engine> engine_;
  std::vector<float> zeros_ = std::vector<float>(128);
  NamedTensor head_{"lm_head.weight",
                    TensorView::contiguous(zeros_.data(), DType::kFloat32, {8, 16})};
};

TEST_F(Upkeep, AnUpdateOutlastsASleep) {
  EXPECT_GT(logprob(), -std::log(8.0F) + 0.01F);
  engine_->update_weights(std::span(&head_, 1));
  engine_->sleep();
  EXPECT_THAT([&] { logprob(); }, ThrowsMessage<Error>(HasSubstr("asleep")));
  engine_->wake_up();
  EXPECT_NEAR(logprob(), -std::log(8.0F), 1e-5);
}

TEST_F(Upkeep, ATensorThatItCannotReadIsRefused) {
  const float before = logprob();
  std::vector<NamedTensor> wrong(3, head_);
  wrong[0].tensor.strides = {1, 8};
  wrong[1].tensor.data = nullptr;
  wrong[2].tensor.device = Device::cuda(1);
  for (const NamedTensor& weight : wrong) {
    const std::vector weights{head_, weight};
    EXPECT_THAT([&] { engine_->update_weights(weights); },
                ThrowsMessage<Error>(HasSubstr("tensor lm_head.weight is")));
  }
  EXPECT_EQ(logprob(), before);
}

}  // namespace
}  // namespace fulmen::checkpoint_test
