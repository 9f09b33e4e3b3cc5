#include "image/codecs.h"

#ifdef PYLOADER_PNG

#include <png.h>

#include <csetjmp>
#include <cstdio>
#include <string_view>

namespace pyloader {
namespace {

class Png {
 public:
  explicit Png(std::span<const uint8_t> file) : left_(file) {
    png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, png_const_charp) {});
    if (!png || !(info = png_create_info_struct(png))) {
      png_destroy_read_struct(&png, nullptr, nullptr);
      throw std::bad_alloc();
    }
    png_set_read_fn(png, this, read);
  }
  Png(const Png&) = delete;
  ~Png() { png_destroy_read_struct(&png, &info, nullptr); }

  // libpng reports errors by a long jump, so `calls` must own nothing that needs destroying.
  template <class Calls>
  void guarded(Calls calls) {
    if (setjmp(png_jmpbuf(png))) throw DataError(std::string("the PNG is damaged: ") + message_);
    calls();
  }

  png_structp png = nullptr;
  png_infop info = nullptr;

 private:
  static void fail(png_structp png, png_const_charp message) {
    auto* self = static_cast<Png*>(png_get_error_ptr(png));
    std::snprintf(self->message_, sizeof self->message_, "%s", message);
    png_longjmp(png, 1);
  }

  static void read(png_structp png, png_bytep target, size_t size) {
    std::span<const uint8_t>& left = static_cast<Png*>(png_get_io_ptr(png))->left_;
    if (size > left.size()) png_error(png, "it is cut short");
    std::memcpy(target, left.data(), size);
    left = left.subspan(size);
  }

  std::span<const uint8_t> left_;
  char message_[200] = {};
};

void read_rows(Png& reader, const Picture& picture, size_t row_bytes) {
  const int passes = png_set_interlace_handling(reader.png);
  png_read_update_info(reader.png, reader.info);
  if (png_get_rowbytes(reader.png, reader.info) != row_bytes) png_error(reader.png, "its rows have an unexpected size");
  for (int pass = 0; pass < passes; ++pass) {
    for (int y = 0; y < picture.height; ++y) png_read_row(reader.png, picture.row(y), nullptr);
  }
}

// Pillow scales greys of 2 and 4 bits, and is left those.
bool read_labels(Png& reader, int width, int height, Picture& picture) {
  const int type = png_get_color_type(reader.png, reader.info), depth = png_get_bit_depth(reader.png, reader.info);
  if (depth == 16 && type != PNG_COLOR_TYPE_GRAY) throw StepError("a mask of 16 bits must have one channel");
  if (type != PNG_COLOR_TYPE_PALETTE && (type != PNG_COLOR_TYPE_GRAY || depth == 2 || depth == 4)) return false;
  picture.resize(width, height, depth == 16 ? 4 : 1);
  reader.guarded([&] {
    png_set_packing(reader.png);
    read_rows(reader, picture, static_cast<size_t>(width) * (depth == 16 ? 2 : 1));
  });
  for (int y = 0; depth == 16 && y < height; ++y) {
    uint8_t* const row = picture.row(y);
    for (size_t x = width; x-- > 0;) {
      const int32_t label = row[2 * x] << 8 | row[2 * x + 1];
      std::memcpy(row + 4 * x, &label, 4);
    }
  }
  return true;
}

// Pillow looks for an orientation in three kinds of chunk.
bool may_be_turned(std::string_view file) {
  return file.find("eXIf") != file.npos || file.find("type exif") != file.npos || file.find("adobe.xmp") != file.npos;
}

}  // namespace

const bool kHasPng = true;

bool decode_png(std::span<const uint8_t> file, const DecodeOptions& options, Picture& picture) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (options.mode == Mode::kOther || !text.starts_with("\x89PNG") || (options.exif && may_be_turned(text)))
    return false;
  Png reader(file);
  png_structp png = reader.png;
  reader.guarded([&] {
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);  // Never inflate text or colour profiles.
    png_read_info(png, reader.info);
  });
  const int width = png_get_image_width(png, reader.info), height = png_get_image_height(png, reader.info);
  const int type = png_get_color_type(png, reader.info), depth = png_get_bit_depth(png, reader.info);
  check_pixels(width, height, options.max_pixels);
  picture.orientation = 1;
  picture.content = type == PNG_COLOR_TYPE_PALETTE ? Content::kPalette
                    : type & PNG_COLOR_MASK_COLOR  ? Content::kColours
                                                   : Content::kGreys;
  if (options.size_only) return picture.width = width, picture.height = height, true;
  if (options.mode == Mode::kLabels) return read_labels(reader, width, height, picture);
  // Pillow has rules of its own for these.
  const bool palette = type == PNG_COLOR_TYPE_PALETTE,
             keyed = !palette && png_get_valid(png, reader.info, PNG_INFO_tRNS);
  if ((type == PNG_COLOR_TYPE_GRAY && depth == 16) || (options.mode == Mode::kPalette && !palette) ||
      (options.mode == Mode::kRgba && keyed)) {
    return false;
  }

  const bool one_byte =
      options.mode == Mode::kPalette || (options.mode == Mode::kGrey && type == PNG_COLOR_TYPE_GRAY && !keyed);
  picture.resize(width, height, one_byte ? 1 : 4);
  reader.guarded([&] {
    options.mode == Mode::kPalette ? png_set_packing(png) : png_set_expand(png);
    png_set_strip_16(png);
    if (!one_byte) png_set_gray_to_rgb(png), png_set_filler(png, 255, PNG_FILLER_AFTER);
    read_rows(reader, picture, picture.row_bytes());
  });
  if (options.mode == Mode::kGrey && !one_byte) rgb_to_grey(picture);
  return true;
}

}  // namespace pyloader

#else

namespace pyloader {

const bool kHasPng = false;
bool decode_png(std::span<const uint8_t>, const DecodeOptions&, Picture&) { return false; }

}  // namespace pyloader

#endif
