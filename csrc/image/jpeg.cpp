#include "image/codecs.h"

#ifdef PYLOADER_JPEG

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <string_view>

// clang-format off: jerror.h needs the configuration that jpeglib.h reads.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace pyloader {
namespace {

constexpr int kMostScans = 200;  // Each scan of a progressive file costs a pass over the whole image.

std::string_view as_text(const uint8_t* data, size_t size) { return {reinterpret_cast<const char*>(data), size}; }

// From the first directory of a TIFF structure. 0 if it has none.
int read_orientation(std::string_view tiff) {
  const auto number = [&](size_t at, size_t bytes) {
    uint32_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i) {
      value = value << 8 | static_cast<uint8_t>(tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t entry = directory + 2, left = number(directory, 2); left > 0; --left, entry += 12) {
    if (number(entry, 2) != 0x112) continue;
    const uint32_t value = number(entry + 8, number(entry + 2, 2) == 4 ? 4 : 2);
    return value >= 1 && value <= 8 ? value : 1;
  }
  return 0;
}

// False for a lossless or hierarchical process, or for samples of other than 8 bits.
bool is_ordinary(std::span<const uint8_t> file) {
  for (size_t at = 2; at + 4 < file.size() && file[at] == 0xff;) {
    const uint8_t marker = file[at + 1];
    if (marker >> 4 == 0xc && (marker & 3 || marker == 0xc0)) return (marker & 7) < 3 && file[at + 4] == 8;
    at += marker == 0xff ? 1 : 2 + (file[at + 2] << 8 | file[at + 3]);
  }
  return true;  // libjpeg finds its way, or says what is wrong.
}

class Jpeg {
 public:
  Jpeg() {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = [](j_common_ptr common, int level) {
      // libjpeg would go on and make up the rest of the image. Stray bytes between segments are harmless.
      const int code = common->err->msg_code;
      const bool ends = code == JWRN_JPEG_EOF && !static_cast<Jpeg*>(common->client_data)->lacks_end_marker;
      if (level < 0 && (ends || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC))
        fail(common);
    };
    progress_.progress_monitor = [](j_common_ptr common) {
      if (reinterpret_cast<j_decompress_ptr>(common)->input_scan_number > kMostScans)
        ERREXIT1(common, JERR_BAD_SCAN_SCRIPT, kMostScans);
    };
    guarded([&] { jpeg_create_decompress(&info); });
    info.progress = &progress_;
  }
  Jpeg(const Jpeg&) = delete;
  ~Jpeg() { jpeg_destroy_decompress(&info); }

  // libjpeg reports errors by a long jump, so `calls` must own nothing that needs destroying.
  template <class Calls>
  void guarded(Calls calls) {
    if (setjmp(escape_)) throw DataError(std::string("the JPEG is damaged: ") + message_);
    calls();
  }

  // 0 if only XMP gives one.
  int orientation() const {
    int found = 1;
    for (jpeg_saved_marker_ptr marker = info.marker_list; marker; marker = marker->next) {
      const std::string_view text = as_text(marker->data, marker->data_length);
      if (const int value = text.starts_with(std::string_view("Exif\0\0", 6)) ? read_orientation(text.substr(6)) : 0)
        return value;
      if (text.find("tiff:Orientation") != text.npos) found = 0;
    }
    return found;
  }

  jpeg_decompress_struct info{};
  bool lacks_end_marker = false;

 private:
  [[noreturn]] static void fail(j_common_ptr common) {
    auto* self = static_cast<Jpeg*>(common->client_data);
    common->err->format_message(common, self->message_);
    std::longjmp(self->escape_, 1);
  }

  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf escape_;
  char message_[JMSG_LENGTH_MAX] = {};
};

// For a file with no end marker. Zeros are valid data, so all but two are taken off: they may stand for a lost rest.
bool has_all_pixels(std::span<const uint8_t> file) {
  const size_t size = as_text(file.data(), file.size()).find_last_not_of('\0') + 1;
  if (size == file.size()) return false;
  Jpeg jpeg;
  jpeg.lacks_end_marker = true;
  jpeg_decompress_struct& info = jpeg.info;
  try {
    jpeg.guarded([&] {
      jpeg_mem_src(&info, file.data(), std::min(size + 2, file.size()));
      jpeg_read_header(&info, TRUE);
      jpeg_read_coefficients(&info);
    });
  } catch (const DataError&) {
    return false;
  }
  if (info.arith_code) return false;  // It runs out of data without a word.
  if (!info.progressive_mode) return !jpeg_has_multiple_scans(&info);
  return std::all_of(*info.coef_bits, *info.coef_bits + info.num_components * DCTSIZE2,
                     [](int lacking) { return lacking == 0; });
}

// JPEG files hold CMYK inverted. The arithmetic is Pillow's.
void cmyk_to_rgb(Picture& picture) {
  for (uint8_t *pixel = picture.row(0), *end = picture.row(picture.height); pixel < end; pixel += 4) {
    for (int c = 0; c < 3; ++c) {
      const int product = (255 - pixel[c]) * pixel[3] + 128;
      pixel[c] = pixel[3] - ((product + (product >> 8)) >> 8);
    }
    pixel[3] = 255;
  }
}

}  // namespace

const bool kHasJpeg = true;

bool decode_jpeg(std::span<const uint8_t> file, const DecodeOptions& options, const ChooseRegion& choose,
                 Picture& picture, int& left) {
  if (options.mode > Mode::kRgba || !as_text(file.data(), file.size()).starts_with("\xff\xd8\xff")) return false;
  if (!is_ordinary(file)) return false;
  Jpeg jpeg;
  jpeg_decompress_struct& info = jpeg.info;
  jpeg.guarded([&] {
    jpeg_mem_src(&info, file.data(), file.size());
    if (options.exif) jpeg_save_markers(&info, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info, TRUE);
  });
  check_pixels(info.image_width, info.image_height, options.max_pixels);
  // Decoding stops below the region, and must not depend on that to miss a cut.
  const std::string_view scans = as_text(info.src->next_input_byte, info.src->bytes_in_buffer);
  jpeg.lacks_end_marker = !options.size_only && scans.rfind("\xff\xd9") == scans.npos;
  if (jpeg.lacks_end_marker && !has_all_pixels(file)) throw DataError("the JPEG is cut short");
  const int orientation = jpeg.orientation();
  if (orientation == 0) return false;
  picture.orientation = orientation, picture.content = Content::kColours;

  const Region region = choose(info.image_width, info.image_height, orientation);
  if (options.size_only) return true;
  const bool cmyk = info.num_components == 4, grey = options.mode == Mode::kGrey && info.num_components == 1;
  info.out_color_space = cmyk ? JCS_CMYK : grey ? JCS_GRAYSCALE : JCS_EXT_RGBA;
  info.scale_denom = region.shrink;
  JDIMENSION start = 0, width = 0;
  jpeg.guarded([&] {
    jpeg_start_decompress(&info);
    // Chroma is interpolated, so the pixels at the very edge of a partial row differ from those of a whole one.
    start = std::max(0, region.left - 2);
    width = std::min<int>(info.output_width, region.right + 4) - start;
    if (width < info.output_width) jpeg_crop_scanline(&info, &start, &width);
    if (region.top > 0) jpeg_skip_scanlines(&info, region.top);
  });
  left = start;
  picture.resize(width, region.bottom - region.top, grey ? 1 : 4);
  jpeg.guarded([&] {
    for (int y = 0; y < picture.height;) {
      JSAMPROW rows[16];
      const int count = std::min(16, picture.height - y);
      for (int k = 0; k < count; ++k) rows[k] = picture.row(y + k);
      const int got = jpeg_read_scanlines(&info, rows, count);
      if (got == 0) ERREXIT(&info, JERR_TOO_LITTLE_DATA);
      y += got;
    }
  });
  if (cmyk) cmyk_to_rgb(picture);
  if (options.mode == Mode::kGrey && !grey) rgb_to_grey(picture);
  return true;
}

}  // namespace pyloader

#else

namespace pyloader {

const bool kHasJpeg = false;
bool decode_jpeg(std::span<const uint8_t>, const DecodeOptions&, const ChooseRegion&, Picture&, int&) { return false; }

}  // namespace pyloader

#endif
