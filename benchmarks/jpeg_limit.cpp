// The yardstick for images: libjpeg-turbo decodes whole pictures from memory on all threads, and does nothing else.
// Usage: jpeg_limit FOLDER THREADS EPOCHS. Prints each epoch's seconds.

#include <atomic>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

// It needs <cstdio> first.
#include <jpeglib.h>

static void decode(const std::vector<unsigned char>& file, std::vector<unsigned char>& pixels) {
  jpeg_decompress_struct info;
  jpeg_error_mgr errors;
  info.err = jpeg_std_error(&errors);
  jpeg_create_decompress(&info);
  jpeg_mem_src(&info, file.data(), file.size());
  jpeg_read_header(&info, TRUE);
  jpeg_start_decompress(&info);
  pixels.resize(3 * info.output_width * info.output_height);
  while (info.output_scanline < info.output_height) {
    JSAMPROW row = pixels.data() + 3 * info.output_width * info.output_scanline;
    jpeg_read_scanlines(&info, &row, 1);
  }
  jpeg_destroy_decompress(&info);
}

int main(int count, char** arguments) {
  if (count != 4) return 2;
  std::vector<std::vector<unsigned char>> files;
  for (const auto& entry : std::filesystem::directory_iterator(arguments[1])) {
    std::ifstream stream(entry.path(), std::ios::binary);
    files.emplace_back(std::istreambuf_iterator<char>(stream), std::istreambuf_iterator<char>());
  }
  for (int epoch = 0; epoch < std::stoi(arguments[3]); ++epoch) {
    std::atomic<size_t> next{0};
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> workers;
      for (int i = 0; i < std::stoi(arguments[2]); ++i) {
        workers.emplace_back([&] {
          std::vector<unsigned char> pixels;
          for (size_t number; (number = next++) < files.size();) decode(files[number], pixels);
        });
      }
    }
    std::printf("%.9f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
}
