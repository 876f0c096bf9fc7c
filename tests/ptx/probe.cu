// The smallest user of our launch code, so that a fault planted there compiles in seconds.
#include "cuda/launch.cuh"

__global__ void mark(int* place) { *place = 1; }

extern "C" __attribute__((visibility("default"))) const char* probe(int* place) {
  static std::string message;
  try {
    ff::launch(mark, {.workers = 1, .device = 0}, 1, 1, 0, place);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
