#include <cstdio>
#include <random>

#include "check.h"
#include "image/image_decoder.h"
#include "image/resample.h"

#if defined(PYLOADER_JPEG) && defined(PYLOADER_PNG)
#include <jpeglib.h>
#include <png.h>
#endif

namespace pyloader {

using Encoded = std::vector<uint8_t>;

TEST(vector_and_plain_resampling_agree) {
  std::mt19937 random(3);
  const auto up_to = [&](int highest) { return 1 + static_cast<int>(random() % highest); };
  for (int round = 0; round < 400; ++round) {
    const int channels = up_to(4);
    Picture source;
    source.resize(up_to(90), up_to(40), channels == 1 ? 1 : 4);
    for (size_t i = 0; i < source.bytes.size(); ++i) source.bytes.data()[i] = random();
    Window window(source.width, source.height);
    window.filter = Filter(random() % 4), window.antialias = random() % 2, window.x.flipped = random() % 2;
    for (Axis* axis : {&window.x, &window.y}) {
      axis->resize(up_to(70));
      const int length = up_to(axis->size);
      axis->crop(up_to(axis->size - length + 1) - 1, length);
    }
    const int width = window.x.size, plane = width * window.y.size;
    Encoded results[2] = {Encoded(plane * channels), Encoded(plane * channels)};
    for (bool vectors : {false, true})
      resample(source, window, {results[vectors].data(), channels, 1, width, plane}, vectors);
    CHECK(results[0] == results[1]);
  }
}

#if defined(PYLOADER_JPEG) && defined(PYLOADER_PNG)

constexpr int kWidth = 75, kHeight = 53;

static Encoded pattern() {
  Encoded pixels(4 * kWidth * kHeight);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = i % 97 + i / 300 * 3;
  return pixels;
}

static Encoded make_jpeg(J_COLOR_SPACE space, int components, bool progressive, uint8_t orientation) {
  jpeg_compress_struct info;
  jpeg_error_mgr errors;
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* data = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &data, &size);
  info.image_width = kWidth, info.image_height = kHeight, info.input_components = components,
  info.in_color_space = space;
  jpeg_set_defaults(&info);
  if (progressive) jpeg_simple_progression(&info);
  jpeg_start_compress(&info, TRUE);
  const uint8_t exif[] = {'E', 'x', 'i', 'f',  0, 0, 'M', 'M', 0, 42, 0, 0,           0, 8,
                          0,   1,   1,   0x12, 0, 3, 0,   0,   0, 1,  0, orientation, 0, 0};
  jpeg_write_marker(&info, JPEG_APP0 + 1, exif, sizeof exif);
  Encoded pixels = pattern();
  for (JSAMPROW row = pixels.data(); info.next_scanline < kHeight; row += components * kWidth)
    jpeg_write_scanlines(&info, &row, 1);
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  const Encoded file(data, data + size);
  std::free(data);
  return file;
}

static Encoded make_png(uint32_t format) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION, image.width = kWidth, image.height = kHeight, image.format = format;
  Encoded file(1 << 16);
  png_alloc_size_t size = file.size();
  CHECK(png_image_write_to_memory(&image, file.data(), &size, 0, pattern().data(), 0, nullptr));
  file.resize(size);
  return file;
}

TEST(cut_and_mutated_images_decode_or_fail_cleanly) {
  Step area{Step::Kind::kRandomResizedCrop, 9, 12}, crop{Step::Kind::kRandomCrop, 20, 20}, flip{Step::Kind::kFlip};
  area.scale = {0.05, 1}, area.ratio = {0.5, 2}, flip.chance = 0.5;
  crop.pad_if_needed = true, crop.border = {1, 2, 3, 4, Edge::kReflect};
  const std::vector<Step> lists[] = {{}, {area, flip}, {flip, crop, area}, {Step{Step::Kind::kCenterCrop, 30, 99}}};
  const Encoded files[] = {
      make_jpeg(JCS_RGB, 3, false, 1),  make_jpeg(JCS_RGB, 3, true, 6), make_jpeg(JCS_GRAYSCALE, 1, false, 3),
      make_jpeg(JCS_CMYK, 4, false, 7), make_png(PNG_FORMAT_RGBA),      make_png(PNG_FORMAT_GRAY)};
  std::mt19937 random(4);
  size_t survived = 0;
  for (const Encoded& sound : files) {
    const auto fails = [&](const Encoded& file) {
      const bool grey = random() % 3 == 0;
      ImageDecoder::Options options;
      options.source.decode = {grey ? Mode::kGrey : Mode::kRgb, true, 1 << 20};
      options.source.channels = grey ? 1 : 3, options.channels_last = random() % 2;
      options.views = {lists[random() % 4], lists[random() % 4]};
      if (grey && &sound == &files[5] && random() % 2) {
        options.leader = options.source, options.source.decode.mode = Mode::kLabels, options.wide_fill = random() % 2;
      }
      const ImageDecoder decoder(options);
      Encoded pixels;
      size_t allocated = 0;
      const auto allocate = [&](size_t, const RowDecoder::Shape& shape) {
        pixels = Encoded(shape[0] * shape[1] * (shape.size() > 2 ? shape[2] : 1));
        allocated += pixels.size();
        return pixels.data();
      };
      const RowDecoder::Value values[] = {file, sound};
      const uint64_t key = random();
      size_t measured = 0;
      message_of<DataError>([&] { measured = decoder.measure(values, key); });
      const bool failed = !message_of<DataError>([&] { decoder.decode(values, key, allocate); }).empty();
      CHECK(failed || measured == allocated);
      return failed;
    };
    for (int round = 0; round < 50; ++round) CHECK(!fails(sound));
    for (size_t size = 0; size + 20 < sound.size(); size += 7)
      CHECK(fails(Encoded(sound.begin(), sound.begin() + size)));
    for (int round = 0; round < 1000; ++round) {
      Encoded file = sound;
      for (int k = 0; k <= round % 3; ++k)
        file[random() % (round % 2 ? file.size() : std::min<size_t>(file.size(), 250))] = random();
      survived += !fails(file);
    }
  }
  CHECK(survived > 200 && survived < 5000);
}

#endif

}  // namespace pyloader
