#include "checkpoint/safetensors.h"

#include <vector>

#include "cpp/checkpoint/folder.h"

namespace fulmen::checkpoint_test {
namespace {

using checkpoint::parse_safetensors;
using checkpoint::Safetensors;
using testing::ElementsAre;

const std::string kHeader = R"({"__metadata__": {"format": "pt"},
  "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
  "b": {"dtype": "F32", "shape": [], "data_offsets": [12, 16]},
  "c": {"dtype": "BOOL", "shape": [2], "data_offsets": [16, 18]}})";
const std::string kData = "aaaaaaaaaaaabbbbcc";

std::string one_tensor(const std::string& name, const std::string& data) {
  return safetensors_file(
      "{\"" + name + R"(": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})", data);
}

auto parsing(const std::string& content) {
  return [content] { parse_safetensors(content, "f"); };
}

auto parsing_with(const std::string& from, const std::string& to) {
  return parsing(
      safetensors_file(std::string(kHeader).replace(kHeader.find(from), from.size(), to), kData));
}

TEST(Safetensors, TensorsPointIntoTheFile) {
  const std::string content = safetensors_file(kHeader, kData);
  const auto tensors = parse_safetensors(content, "f");
  ASSERT_EQ(tensors.size(), 3U);
  EXPECT_EQ(tensors.at("a").dtype, DType::kBFloat16);
  EXPECT_THAT(tensors.at("a").shape, ElementsAre(2, 3));
  EXPECT_EQ(tensors.at("b").bytes, "bbbb");
  EXPECT_EQ(tensors.at("b").bytes.data(), content.data() + content.size() - 6);
  EXPECT_EQ(tensors.at("c").dtype, std::nullopt);
}

TEST(Safetensors, DamageIsNamed) {
  EXPECT_THAT(parsing(safetensors_file(kHeader, kData.substr(0, 17))),
              is_refused("f is cut short: tensor c ends at byte 18"));
  EXPECT_THAT(parsing_with("[2, 3]", "[2, 4]"), is_refused("tensor a has 12 bytes"));
  EXPECT_THAT(parsing_with("[2, 3]", "[4611686018427387907, 2, 1]"),
              is_refused("tensor a has 12 bytes"));
  EXPECT_THAT(parsing_with("[2, 3]", "[-2, -3]"), is_refused("a.shape[0] is -2"));
  EXPECT_THAT(parsing_with("[12, 16]", "[10, 14]"), is_refused("tensors a and b overlap"));
  EXPECT_THAT(parsing_with("[12, 16]", "[16, 12]"), is_refused("b.data_offsets[1] is 12"));
  EXPECT_THAT(parsing_with("[12, 16]", "[12]"), is_refused("b.data_offsets is a list of 1"));
  EXPECT_THAT(parsing_with("\"dtype\"", "\"type\""), is_refused("a.dtype is missing"));
  EXPECT_THAT(parsing("<!DOCTYPE html>"), is_refused("f is not a safetensors file"));
  EXPECT_THAT(parsing("version https://git-lfs.github.com/spec/v1"), is_refused("git lfs pull"));
}

TEST(Safetensors, EveryShortenedFileIsRefused) {
  const std::string content = safetensors_file(kHeader, kData);
  for (std::size_t size = 0; size < content.size(); ++size) {
    EXPECT_THAT(parsing(content.substr(0, size)), is_refused("cut short")) << size;
  }
}

TEST(Safetensors, ShardsAreJoined) {
  const Folder folder;
  const auto open = [&] { Safetensors{folder.path()}; };
  folder.write("1.safetensors", one_tensor("x", "xxxx"));
  folder.write("model.safetensors.index.json",
               R"({"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}})");
  EXPECT_THAT(open, is_refused(R"(weight_map.y is "2.safetensors"; expected the name of a file)"));
  folder.write("2.safetensors", one_tensor("z", "zzzz"));
  EXPECT_THAT(open, is_refused("2.safetensors: tensor y is missing"));
  folder.write("2.safetensors", one_tensor("y", "yyyy"));
  const Safetensors files(folder.path());
  EXPECT_EQ(files.tensors().at("x").bytes, "xxxx");
  EXPECT_EQ(files.tensors().at("y").bytes, "yyyy");
}

TEST(Safetensors, AnIndexCannotLeaveItsFolder) {
  const Folder folder;
  const Folder other;
  other.write("1.safetensors", one_tensor("x", "xxxx"));
  folder.write("model.safetensors.index.json",
               R"({"weight_map": {"x": ")" + (other.path() / "1.safetensors").string() + "\"}}");
  EXPECT_THAT([&] { Safetensors{folder.path()}; }, is_refused("a file in that folder"));
}

TEST(Safetensors, PickledWeightsAreRefusedWithTheWayToConvertThem) {
  const Folder folder;
  const auto open = [&] { Safetensors{folder.path()}; };
  EXPECT_THAT(open, is_refused("has neither model.safetensors"));
  folder.write("pytorch_model.bin", "PK");
  EXPECT_THAT(open, is_refused("save_pretrained"));
}

TEST(Safetensors, AFuzzedFileIsRefusedOrStaysInBounds) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string text = safetensors_file(mutated(kHeader, random), kData);
    if (round % 4 == 0) text = mutated(text, random);
    const std::vector<char> content(text.begin(), text.end());  // With no slack to read past.
    try {
      for (const auto& [name, tensor] : parse_safetensors({content.data(), content.size()}, "f")) {
        ASSERT_GE(tensor.bytes.data(), content.data() + 8);
        ASSERT_LE(tensor.bytes.data() + tensor.bytes.size(), content.data() + content.size());
        if (!tensor.dtype) continue;
        double size = size_of(*tensor.dtype);
        for (const std::int64_t extent : tensor.shape) size *= static_cast<double>(extent);
        ASSERT_EQ(size, tensor.bytes.size()) << text;
      }
      ++accepted;
    } catch (const Error& error) {
      ASSERT_EQ(error.kind(), Error::Kind::kValue);
    }
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_LT(accepted, 10000);
}

}  // namespace
}  // namespace fulmen::checkpoint_test
