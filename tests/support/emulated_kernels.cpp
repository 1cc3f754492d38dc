// Runs launches for cpu_builds.py, on memory that both have mapped. It is built for another processor.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <iostream>
#include <string>

extern "C" const char* run_launches(const int64_t* words, int64_t bytes);
extern "C" void run_in_team();

// Answers each line with a number. A run that fails adds a line with the message.
int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  void* memory = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  std::cout << reinterpret_cast<int64_t>(memory) << std::endl;
  for (std::string verb, word, path; std::cin >> verb >> word && std::getline(std::cin >> std::ws, path);) {
    if (verb == "run") {
      const char* failure = run_launches(static_cast<int64_t*>(memory), std::stoll(word));
      std::cout << (failure ? "1\n" + std::string(failure) : "0") << std::endl;
      continue;
    }
    void* library = dlopen(path.c_str(), RTLD_NOW);
    *static_cast<void (**)()>(dlsym(library, "team_runner")) = run_in_team;
    void* symbol = dlsym(library, word.c_str());
    std::cout << (verb == "call" ? reinterpret_cast<bool (*)()>(symbol)() : reinterpret_cast<int64_t>(symbol)) << std::endl;
  }
}
