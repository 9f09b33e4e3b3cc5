#include "chunk/links.h"

#include "chunk/crc32c.h"
#include "chunk/file.h"

namespace pyloader {
namespace {

struct Member {
  uint32_t archive, checksum;
  uint64_t offset, size;
};

bool stays_inside(const std::string& path) {
  return path.find('\0') == path.npos && ("/" + path + "/").find("/../") == path.npos;
}

}  // namespace

void Links::follow(size_t start, Buffer& target) const {
  uint8_t* const link = target.data() + start;
  const size_t size = target.size() - start;
  const char kind = size ? *link : 0;
  if (kind == 'I') {
    std::memmove(link, link + 1, size - 1);
    return target.truncate(target.size() - 1);
  }
  if (kind == 'F' && !folder.empty()) {
    if (const std::string path(link + 1, link + size); stays_inside(path)) {
      target.truncate(start);
      return read_whole_file(folder + "/" + path, target);
    }
  }
  if (kind == 'M' && size == 1 + sizeof(Member)) {
    if (const auto member = load_unaligned<Member>(link + 1); member.archive - first_archive < archives.size()) {
      const Archive& archive = archives[member.archive - first_archive];
      target.truncate(start);
      if (read_part(archive.path, member.offset, member.size, target) &&
          crc32c(target.data() + start, member.size) == member.checksum) {
        return;
      }
      throw DataError(archive.name + " has changed since it was indexed, or is damaged. Open it again");
    }
  }
  throw DataError("its entry in the index is damaged");
}

}  // namespace pyloader
