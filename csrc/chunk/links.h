// Values that stand for bytes which lie elsewhere. docs/format.md specifies them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "chunk/pages.h"
#include "common/buffer.h"

namespace pyloader {

struct Links {
  static constexpr char kFile = 'F', kMember = 'M', kInline = 'I', kError = 'E';  // A link's first byte.

  struct Archive {
    std::string path, name;
    std::shared_ptr<const Pages> pages = {};  // In place of a path.
  };

  std::vector<size_t> columns;
  std::string folder;  // What paths are relative to. Empty if no link may lead to a local file.
  uint64_t first_archive = 0;
  std::vector<Archive> archives = {};  // Those from that number on.
  bool confined = true;                // Whether paths must stay below the folder.
  // Appends a file that is not local. It gets the URLs among the paths, or all of them if there is no folder.
  std::function<void(const std::string& path, Buffer& target)> download = {};
  // The file that errors name for such a path, if the path is no URL.
  std::function<std::string(const std::string& path)> name_of = {};

  // Replaces the link that lies at the end of `target`, from `start` on, by what it stands for. Text is checked, and
  // loses its byte order mark.
  void follow(size_t start, Buffer& target, bool is_text) const;
  // Reads the members that these links lead to, which lie near each other.
  void read_ahead(std::span<const std::string> links, Pins& pins) const;
  // The file that a link leads to, as errors name it. Empty if it leads to none.
  std::string file_of(std::string_view link) const;
  // The path of the local file that it leads to. Empty if it leads anywhere else.
  std::string local_file(std::string_view link) const;

 private:
  bool is_download(std::string_view path) const;
  void read(const std::string& link, Buffer& target) const;
};

}  // namespace pyloader
