#include "ranks.h"

#include "fulmen/error.h"

namespace fulmen::python {
namespace {

namespace nb = nanobind;

nb::object view_of(std::span<const std::byte> bytes) {
  constexpr int kWritable = 0x200;  // PyBUF_WRITE, without which torch warns.
  auto* data = const_cast<char*>(reinterpret_cast<const char*>(bytes.data()));
  return nb::steal(PyMemoryView_FromMemory(data, std::ssize(bytes), kWritable));
}

class PythonRanks : public Ranks {
 public:
  explicit PythonRanks(nb::handle group)
      : group_(group.inc_ref()),
        rank_(nb::cast<int>(group.attr("rank"))),
        size_(nb::cast<int>(group.attr("size"))) {}
  ~PythonRanks() override {
    const nb::gil_scoped_acquire gil;
    group_.dec_ref();
  }
  PythonRanks(const PythonRanks&) = delete;
  PythonRanks& operator=(const PythonRanks&) = delete;

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  void broadcast(std::span<std::byte> bytes) override { call("broadcast", bytes); }
  void gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    call("gather", own, all);
  }
  /// The group calls `check` with the GIL, so never while it is being replaced.
  void watch(const std::function<void()>& check) override {
    const nb::gil_scoped_acquire gil;
    *check_ = check;
    const auto call_latest = [latest = check_] {
      if (*latest) (*latest)();
    };
    group_.attr("check") = check ? nb::cpp_function(call_latest) : nb::object(nb::none());
  }

 private:
  /// The engine throws a failure again and again, which a Python exception doesn't allow.
  template <typename... Spans>
  void call(const char* method, Spans... spans) {
    const nb::gil_scoped_acquire gil;
    try {
      group_.attr(method)(view_of(spans)...);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_KeyboardInterrupt))
        throw Error(Error::Kind::kDevice, nb::str(error.value()).c_str());
      PyErr_SetInterrupt();
      throw Error(Error::Kind::kDevice, "a step was interrupted, which left the ranks out of step");
    }
  }

  nb::handle group_;
  int rank_;
  int size_;
  std::shared_ptr<std::function<void()>> check_ = std::make_shared<std::function<void()>>();
};

}  // namespace

std::shared_ptr<Ranks> ranks_of(nb::handle group) { return std::make_shared<PythonRanks>(group); }

}  // namespace fulmen::python
