// Calls a list of kernels. A launch is 64-bit words: the address, the two counts, whether the kernel opens
// an OpenMP region of its own, the integers, and the floats.
//
// On x86-64 and AArch64, integers and floats fill separate registers, each kind in order, and the caller
// cleans the stack. One call with the most of each therefore suits every kernel.
#include <cstdint>
#include <cstring>
#include <exception>
#include <string>
#include <utility>

extern "C" void hold_team(), release_team(), close_team();

namespace {

constexpr int MAX_INTEGERS = 64, MAX_FLOATS = 8;  // as in launch.py

template <size_t> using Integer = int64_t;

template <size_t... I> void call(int64_t address, const double* f, const int64_t* integers, std::index_sequence<I...>) {
  using Kernel = void(double, double, double, double, double, double, double, double, Integer<I>...);
  reinterpret_cast<Kernel*>(address)(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], integers[I]...);
}

}  // namespace

// Returns the message of a kernel that threw, or null.
extern "C" const char* run_launches(const int64_t* word, int64_t bytes) {
  int64_t integers[MAX_INTEGERS] = {};
  double floats[MAX_FLOATS] = {};
  const char* failure = nullptr;
  hold_team();
  try {
    for (const int64_t* end = word + bytes / 8; word < end; word += 4 + word[1] + word[2]) {
      std::memcpy(integers, word + 4, word[1] * 8);
      std::memcpy(floats, word + 4 + word[1], word[2] * 8);
      if (word[3]) close_team();
      call(word[0], floats, integers, std::make_index_sequence<MAX_INTEGERS>());
    }
  } catch (const std::exception& error) {
    static thread_local std::string message;
    failure = (message = error.what()).c_str();
  }
  release_team();
  return failure;
}
