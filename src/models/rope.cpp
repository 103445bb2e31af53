// Frequencies and angles are rounded to fp32 where transformers rounds them. Models were trained on
// those angles, which at long positions differ visibly from the exact ones.
#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/views.h"
#include "models/model.h"
#include "ops/layers/copy.h"

namespace fulmen::models {
namespace {

using checkpoint::Json;

constexpr double kTurn = 2 * std::numbers::pi;

/// Moves `share` of the way from a frequency to the one that is `factor` times slower.
float slowed(float frequency, double factor, double share) {
  return static_cast<float>(frequency * (1 - share) + frequency / factor * share);
}

void apply_llama3(const Json& scaling, double trained_context, Rope& rope) {
  const double factor = scaling.at("factor").positive();
  const double low = scaling.at("low_freq_factor").positive();
  const double high = scaling.at("high_freq_factor").positive();
  if (high < low) scaling.at("high_freq_factor").reject("at least low_freq_factor");
  for (float& frequency : rope.frequencies) {
    const double turns = trained_context * frequency / kTurn;
    const double share = turns <= low ? 1 : turns >= high ? 0 : (high - turns) / (high - low);
    frequency = slowed(frequency, factor, share);
  }
}

/// A setting for which 0 also means the default.
double nonzero_or(const Json& scaling, const char* key, double fallback) {
  const std::optional<Json> given = scaling.find(key);
  return given && given->number() != 0 ? given->positive() : fallback;
}

double yarn_magnitude(const Json& scaling, double factor) {
  const auto growth = [factor](double rate) {
    return factor <= 1 ? 1 : 0.1 * rate * std::log(factor) + 1;
  };
  const double above = nonzero_or(scaling, "mscale", 0);
  const double below = nonzero_or(scaling, "mscale_all_dim", 0);
  const double usual = above != 0 && below != 0 ? growth(above) / growth(below) : growth(1);
  return scaling.positive_or("attention_factor", usual);
}

void apply_yarn(const Json& scaling, double trained_context, double theta, double factor,
                Rope& rope) {
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(trained_context / (times * kTurn)) / std::log(theta);
  };
  double low = pair_that_turns(nonzero_or(scaling, "beta_fast", 32));
  double high = pair_that_turns(nonzero_or(scaling, "beta_slow", 1));
  if (scaling.boolean_or("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  if (low == high) high += 0.001;
  double pair = 0;
  for (float& frequency : rope.frequencies) {
    frequency = slowed(frequency, factor, std::clamp((pair++ - low) / (high - low), 0.0, 1.0));
  }
  rope.magnitude = static_cast<float>(yarn_magnitude(scaling, factor));
}

/// The settings, which lie in one of two objects or at the top of config.json.
class RopeSettings {
 public:
  explicit RopeSettings(const Json& config) : config_(config), own_(config.find("rope_scaling")) {
    if (!own_ || own_->members().empty()) own_ = config.find("rope_parameters");
  }

  [[nodiscard]] const std::optional<Json>& own() const { return own_; }

  [[nodiscard]] std::optional<Json> find(const char* key) const {
    std::optional<Json> found = own_ ? own_->find(key) : std::nullopt;
    if (!found) found = config_.find(key);
    if (const std::optional<Json> other = config_.find("rope_parameters"); !found && other) {
      found = other->find(key);
    }
    return found;
  }

 private:
  const Json& config_;
  std::optional<Json> own_;
};

int stretched(int context, double length) {
  return static_cast<int>(std::clamp<double>(length, context, kLargestSize));
}

}  // namespace

Rope plain_rope(double theta, int dims) {
  Rope rope;
  for (int dim = 0; dim < dims; dim += 2) {
    const float exponent = static_cast<float>(dim) / static_cast<float>(dims);
    rope.frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }
  return rope;
}

Rope read_rope(const Json& config, int head_dim, double usual_theta, int& context) {
  const RopeSettings settings(config);
  if (const auto part = settings.find("partial_rotary_factor"); part && part->number() != 1) {
    part->reject("1 in this family");
  }
  const std::optional<Json> given_theta = settings.find("rope_theta");
  const double theta = given_theta ? given_theta->number() : usual_theta;
  if (given_theta && theta <= 1) given_theta->reject("a number above 1");
  Rope rope = plain_rope(theta, head_dim);

  const std::optional<Json>& own = settings.own();
  if (!own) return rope;
  const Json& scaling = *own;
  if (!scaling.find("rope_type") && !scaling.find("type") && !scaling.find("factor")) return rope;
  const Json type =
      scaling.at(!scaling.find("rope_type") && scaling.find("type") ? "type" : "rope_type");
  const std::optional<Json> original = settings.find("original_max_position_embeddings");
  const double trained_context = original ? original->positive() : context;

  if (type.text() == "linear") {
    const double factor = scaling.at("factor").positive();
    for (float& frequency : rope.frequencies) frequency = slowed(frequency, factor, 1);
    context = stretched(context, trained_context * factor);
  } else if (type.text() == "llama3") {
    apply_llama3(scaling, trained_context, rope);
  } else if (type.text() == "yarn") {
    const double factor = scaling.positive_or("factor", context / trained_context);
    apply_yarn(scaling, trained_context, theta, factor, rope);
    context = stretched(context, trained_context * factor);
  } else if (type.text() != "default") {
    type.reject(R"("default", "linear", "llama3" or "yarn")");
  }
  return rope;
}

runtime::Tensor rope_tables(const Rope& rope, int positions, Device device,
                            const Context& context) {
  const std::int64_t pairs = std::ssize(rope.frequencies);
  runtime::Tensor tables(DType::kFloat32, {2, positions, pairs}, device);
  std::vector<float> values(positions * pairs);
  const TensorView host =
      TensorView::contiguous(values.data(), DType::kFloat32, {positions, pairs});
  for (const int table : {0, 1}) {
    float* value = values.data();
    for (int position = 0; position < positions; ++position) {
      for (const float frequency : rope.frequencies) {
        const float angle = static_cast<float>(position) * frequency;
        *value++ = rope.magnitude * (table == 0 ? std::cos(angle) : std::sin(angle));
      }
    }
    ops::copy(host, select(tables.view(), table), context);
  }
  return tables;
}

}  // namespace fulmen::models
