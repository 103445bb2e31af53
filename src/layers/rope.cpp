// Frequencies and angles are rounded to fp32 where transformers rounds them. Models were trained on
// those angles, which at long positions differ visibly from the exact ones.
#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/views.h"
#include "ops/layers/copy.h"

namespace fulmen::layers {
namespace {

using checkpoint::Json;

constexpr double kTurn = 2 * std::numbers::pi;

/// In positions for each radian.
float wavelength(double theta, int dim, int dims) {
  return std::pow(static_cast<float>(theta), static_cast<float>(dim) / static_cast<float>(dims));
}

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
  const auto growth = [factor](double rate) { return yarn_mscale(factor, rate); };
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

void apply_longrope(const Json& scaling, double theta, double factor, bool is_long, Rope& rope) {
  const Json list = scaling.at(is_long ? "long_factor" : "short_factor");
  const std::vector<Json> factors = list.items();
  const auto pairs = static_cast<int>(rope.frequencies.size());
  if (std::ssize(factors) != pairs) list.reject(pairs, " numbers, one for each pair of dims");
  for (int i = 0; i < pairs; ++i) {
    rope.frequencies[i] =
        1 / (static_cast<float>(factors[i].positive()) * wavelength(theta, 2 * i, 2 * pairs));
  }
  const double growth =
      std::log(std::max(factor, 1.0)) / std::log(std::max(rope.trained_context, 2));
  rope.magnitude =
      static_cast<float>(scaling.positive_or("attention_factor", std::sqrt(1 + growth)));
}

int rotated_dims(const std::optional<Json>& given, int head_dim, const RopeStyle& style) {
  const double share = given ? given->positive() : style.partial.value_or(1);
  if (given && !style.partial && share != 1) given->reject("1 in this family");
  const int dims = share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (dims == 0 || dims % 2 != 0) {
    refuse("config.json: partial_rotary_factor is ", share,
           "; expected one that leaves an even number of a head's ", head_dim, " dims");
  }
  return dims;
}

/// Empty if the settings name no type and need none.
std::optional<Json> type_in(const std::optional<Json>& settings) {
  if (!settings) return std::nullopt;
  if (const std::optional<Json> by_type = settings->find("full_attention"))
    by_type->reject("none: these settings are not given by the type of layer");
  if (!settings->find("rope_type") && settings->find("type")) return settings->at("type");
  return settings->find("factor") ? settings->at("rope_type") : settings->find("rope_type");
}

}  // namespace

double yarn_mscale(double factor, double rate) {
  return factor <= 1 ? 1 : 0.1 * rate * std::log(factor) + 1;
}

Rope plain_rope(double theta, int dims) {
  Rope rope;
  rope.theta = theta;
  for (int dim = 0; dim < dims; dim += 2) {
    rope.frequencies.push_back(1 / wavelength(theta, dim, dims));
  }
  return rope;
}

std::optional<Json> rope_settings(const Json& config) {
  const std::optional<Json> older = config.find("rope_scaling");
  return older && !older->members().empty() ? older : config.find("rope_parameters");
}

Rope read_rope(const Json& config, const std::optional<Json>& settings, int head_dim,
               const RopeStyle& style, std::optional<int> max_model_len) {
  const auto find = [&](const char* key) {
    for (const std::optional<Json>& place : {settings, {config}, config.find("rope_parameters")}) {
      if (place && place->find(key)) return place->find(key);
    }
    return std::optional<Json>();
  };
  const std::optional<Json> given_theta = find("rope_theta");
  const double theta = given_theta ? given_theta->number() : style.theta;
  if (given_theta && theta <= 1) given_theta->reject("a number above 1");
  const std::optional<Json> given_type = type_in(settings);
  const std::optional<Json> share = find("partial_rotary_factor");
  // It pairs all of a head's dims, and leaves the slowest pairs still.
  const bool is_proportional = given_type && given_type->text() == "proportional";
  const int dims = is_proportional ? head_dim : rotated_dims(share, head_dim, style);
  const int context = config.size_or("max_position_embeddings", 2048);

  Rope rope = plain_rope(theta, dims);
  rope.interleaved = style.interleaved;
  rope.context = rope.usual_context = context;
  if (!settings || !given_type) return rope;
  const Json& scaling = *settings;
  constexpr const char* kTrained = "original_max_position_embeddings";
  const int trained = config.size_or(kTrained, scaling.size_or(kTrained, context));
  rope.trained_context = trained;
  if (style.scales_queries) {
    rope.query_growth = static_cast<float>(scaling.at("llama_4_scaling_beta").number());
  }

  const auto stretched = [context](double length) {
    return static_cast<int>(std::clamp<double>(length, context, checkpoint::kLargestSize));
  };
  const auto factor = [&] { return scaling.positive_or("factor", 1.0 * context / trained); };
  const std::string type =
      style.yarn_is_longrope && (given_type->text() == "su" || given_type->text() == "yarn")
          ? "longrope"
          : given_type->one_of(
                {"default", "linear", "llama3", "yarn", "longrope", "dynamic", "proportional"});
  if (type == "linear") {
    const double slower = scaling.at("factor").positive();
    for (float& frequency : rope.frequencies) frequency = slowed(frequency, slower, 1);
    rope.context = rope.usual_context = stretched(trained * slower);
  } else if (is_proportional) {
    const double turning = std::floor((share ? share->positive() : 1) * dims / 2);
    for (int pair = 0; float& frequency : rope.frequencies) {
      frequency = pair++ < turning ? slowed(frequency, scaling.positive_or("factor", 1), 1) : 0;
    }
  } else if (type == "llama3") {
    apply_llama3(scaling, trained, rope);
  } else if (type == "yarn") {
    apply_yarn(scaling, trained, theta, factor(), rope);
    rope.context = rope.usual_context = stretched(trained * factor());
  } else if (type == "longrope") {
    rope.usual_context = std::min(trained, context);
    apply_longrope(scaling, theta, factor(), max_model_len > trained, rope);
  } else if (type == "dynamic") {
    const double longer = scaling.at("factor").positive();
    rope.context = stretched(context * longer);
    const double growth =
        longer * std::max(max_model_len.value_or(0), context) / context - longer + 1;
    if (dims > 2) {
      rope.frequencies =
          plain_rope(theta * std::pow(growth, dims / (dims - 2.0)), dims).frequencies;
    }
  }
  return rope;
}

std::int64_t RopeTables::bytes(const Rope& rope, int positions) {
  return std::int64_t{sizeof(float)} * positions * (2 * std::ssize(rope.frequencies) + 1);
}

RopeTables::RopeTables(const Rope& rope, int positions, Device device, const Context& context)
    : interleaved(rope.interleaved), memory(DType::kUInt8, {bytes(rope, positions)}, device) {
  auto* next = static_cast<float*>(memory.view().data);
  std::vector<float> values;
  const auto table = [&](std::int64_t columns, const auto& value_at) {
    values.resize(positions * columns);
    for (int position = 0; position < positions; ++position) {
      for (int i = 0; i < columns; ++i) values[position * columns + i] = value_at(position, i);
    }
    const TensorView view = TensorView::contiguous(std::exchange(next, next + values.size()),
                                                   DType::kFloat32, {positions, columns}, device);
    ops::copy(TensorView::contiguous(values.data(), DType::kFloat32, {positions, columns}), view,
              context);
    return view;
  };
  const auto angle = [&](int position, int pair) {
    return static_cast<float>(position) * rope.frequencies[pair];
  };
  const std::int64_t pairs = std::ssize(rope.frequencies);
  cos = table(pairs, [&](int at, int pair) { return rope.magnitude * std::cos(angle(at, pair)); });
  sin = table(pairs, [&](int at, int pair) { return rope.magnitude * std::sin(angle(at, pair)); });
  if (rope.query_growth == 0 || positions <= rope.trained_context) return;
  const TensorView scales = table(1, [&](int position, int /*column*/) {
    const int contexts = position / rope.trained_context;
    return 1 + rope.query_growth * std::log1p(static_cast<float>(contexts));
  });
  query_scales = select(swap_axes(scales), 0);
}

}  // namespace fulmen::layers
