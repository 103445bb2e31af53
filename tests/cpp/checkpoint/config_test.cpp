#include "checkpoint/json.h"
#include "cpp/checkpoint/folder.h"
#include "engine/requests/generation_config.h"

namespace fulmen::checkpoint_test {
namespace {

using checkpoint::Json;
using engine::GenerationConfig;
using testing::ElementsAre;

GenerationConfig generation_config(const char* text, const char* config = "{}",
                                   const EngineOptions& options = {}) {
  const Folder folder;
  if (text != nullptr) folder.write("generation_config.json", text);
  return engine::read_generation_config(folder.path(), Json::parse(config, "config.json"), 100,
                                        options);
}

TEST(Json, ErrorsNameTheFileAndTheSetting) {
  const Json json = Json::parse(R"({"a": {"b": [1, "2", 2.5, 12.0]}, "c": null})", "f");
  const std::vector<Json> items = json.at("a").at("b").items();
  EXPECT_EQ(items[3].integer(0, 12), 12);
  EXPECT_THAT([&] { return items[0].integer(2, 3); },
              is_refused("f: a.b[0] is 1; expected an integer from 2 to 3"));
  EXPECT_THAT([&] { return items[1].number(); }, is_refused(R"(a.b[1] is "2"; expected a number)"));
  EXPECT_THAT([&] { return items[2].integer(0, 9); }, is_refused("a.b[2] is 2.5"));
  EXPECT_THAT([&] { return json.at("a").text(); }, is_refused("a is an object; expected a string"));
  EXPECT_THAT([&] { return json.at("c"); }, is_refused("f: c is missing"));
}

TEST(Json, TextThatIsNotAnObjectIsRefused) {
  const auto parsing = [](const std::string& text) { return [=] { Json::parse(text, "f"); }; };
  EXPECT_THAT(parsing("{\n\"a\": 1,\n}"), is_refused("f is not valid JSON: parse error at line 3"));
  EXPECT_THAT(parsing(""), is_refused("f is not valid JSON"));
  EXPECT_THAT(parsing("\xFF\xFE{"), is_refused("f is in UTF-16"));
  EXPECT_THAT(parsing(std::string(500000, '[') + std::string(500000, ']')),
              is_refused("the content is a list of 1; expected an object"));
  EXPECT_TRUE(Json::parse("\xEF\xBB\xBF{\"a\": true}\r\n", "f").at("a").boolean());
}

TEST(GenerationConfig, TheEndTokensOfBothFilesCount) {
  EXPECT_THAT(generation_config(nullptr, R"({"eos_token_id": 2})").eos_tokens, ElementsAre(2));
  EXPECT_THAT(generation_config(R"({"eos_token_id": [5, 2]})", R"({"eos_token_id": 2})").eos_tokens,
              ElementsAre(2, 5));
  EXPECT_THAT(generation_config(R"({"eos_token_id": null})").eos_tokens, ElementsAre());
}

TEST(GenerationConfig, TheOptionsOutrankTheFile) {
  EngineOptions options;
  options.eos_token_ids = {7, 2, 100};
  options.override_generation_config = R"({"temperature": 0.5, "top_k": null})";
  const char* text = R"({"eos_token_id": 2, "do_sample": false, "top_k": 9, "top_p": 0.25})";
  const GenerationConfig config = generation_config(text, "{}", options);
  EXPECT_THAT(config.eos_tokens, ElementsAre(2, 7));
  EXPECT_EQ(std::tuple(config.temperature, config.top_k, config.top_p), std::tuple(0.5F, 0, 0.25F));
  options.generation_config = false;
  EXPECT_EQ(generation_config(text, "{}", options).top_p, 1.0F);
}

TEST(GenerationConfig, SamplingDefaultsAreRead) {
  const GenerationConfig config = generation_config(
      R"({"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 2})");
  EXPECT_EQ(config.temperature, 0.5F);
  EXPECT_EQ(config.top_k, 20);
  EXPECT_EQ(config.top_p, 0.75F);
  EXPECT_EQ(config.min_p, 0.25F);
  EXPECT_EQ(config.repetition_penalty, 2.0F);
  EXPECT_EQ(generation_config("{}").temperature, 1.0F);
  EXPECT_EQ(generation_config(R"({"do_sample": false, "temperature": 0.5})").temperature, 0.0F);
  EXPECT_THAT([] { generation_config(R"({"top_p": 2})"); }, is_refused("top_p is 2"));
}

}  // namespace
}  // namespace fulmen::checkpoint_test
