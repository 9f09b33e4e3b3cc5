#include "chunk/links.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "chunk/crc32c.h"
#include "chunk/file.h"
#include "chunk/url.h"

namespace pyloader {
namespace {

constexpr uint64_t kLongestAnnounced = 64 << 20;
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

struct Member {
  uint32_t archive, checksum;
  uint64_t offset, size;
};

bool stays_inside(const std::string& path) { return ("/" + path + "/").find("/../") == path.npos; }

bool is_member(std::string_view link) { return link.starts_with(Links::kMember) && link.size() == 1 + sizeof(Member); }

bool read_member(const Links::Archive& archive, const Member& member, Buffer& target) {
  if (!archive.pages) return read_part(archive.path, member.offset, member.size, target);
  if (member.offset > archive.pages->size() || member.size > archive.pages->size() - member.offset) return false;
  archive.pages->copy(member.offset, member.size, target.extend(member.size));
  return true;
}

bool is_utf8(std::string_view text) {
  constexpr uint32_t kLowest[] = {0, 0, 0x80, 0x800, 0x10000};  // For each length of a sequence.
  for (size_t at = 0; at < text.size();) {
    const uint8_t lead = text[at++];
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    uint32_t point = lead & (0x7f >> length);
    for (int i = 1; i < length; ++i, ++at) {
      if (at == text.size() || (text[at] & 0xc0) != 0x80) return false;
      point = point << 6 | (text[at] & 0x3f);
    }
    if (point < kLowest[length] || point > 0x10ffff || (point >= 0xd800 && point < 0xe000)) return false;
  }
  return true;
}

void drop(Buffer& target, size_t start, size_t count) {
  std::memmove(target.data() + start, target.data() + start + count, target.size() - start - count);
  target.truncate(target.size() - count);
}

}  // namespace

bool Links::is_download(std::string_view path) const {
  return download && (folder.empty() || path.find("://") != path.npos);
}

std::string Links::file_of(std::string_view link) const {
  if (is_member(link)) {
    const uint64_t number = load_unaligned<Member>(link.data() + 1).archive - first_archive;
    return number < archives.size() ? archives[number].name : "";
  }
  if (!link.starts_with(kFile)) return "";
  const std::string path(link.substr(1));
  if (name_of) return name_of(path);
  if (is_download(path)) {
    std::string url = path.substr(0, path.find('?'));
    if (folder.empty()) url.erase(0, url.rfind('/', url.rfind("://")) + 1);  // A whole URL may follow its folder's.
    drop_credentials(url);
    return url;
  }
  if (confined) return folder + "/" + path;
  std::string file = path.starts_with('/') ? path : folder + "/" + path;
  // A manifest from Windows has backslashes between folders.
  if (file.find('\\') != file.npos && access(file.c_str(), F_OK) != 0) std::ranges::replace(file, '\\', '/');
  return file;
}

std::string Links::local_file(std::string_view link) const {
  if (!link.starts_with(kFile) || link.find('\0') != link.npos) return "";
  const std::string path(link.substr(1));
  return !is_download(path) && !folder.empty() && (!confined || stays_inside(path)) ? file_of(link) : "";
}

void Links::read(const std::string& link, Buffer& target) const {
  if (link.starts_with(kError)) throw DataError(link.substr(1));
  if (link.starts_with(kFile)) {
    const std::string path = link.substr(1);
    if (path.find('\0') != path.npos) throw DataError("the path of its file has a null character");
    if (is_download(path)) return download(path, target);
    if (const std::string file = local_file(link); !file.empty()) return read_whole_file(file, target);
  } else if (is_member(link)) {
    const auto member = load_unaligned<Member>(link.data() + 1);
    if (member.archive - first_archive < archives.size()) {
      const Archive& archive = archives[member.archive - first_archive];
      const size_t start = target.size();
      if (read_member(archive, member, target) && crc32c(target.data() + start, member.size) == member.checksum) return;
      throw DataError(archive.name + " has changed since it was indexed, or is damaged. Open it again");
    }
  }
  throw DataError("its entry in the index is damaged");
}

void Links::read_ahead(std::span<const std::string> links, Pins& pins) const {
  constexpr uint64_t kLongestGap = 64 << 10;
  std::vector<Member> runs;
  for (const std::string& link : links) {
    if (!is_member(link)) continue;
    const auto member = load_unaligned<Member>(link.data() + 1);
    Member* const last = runs.empty() || runs.back().archive != member.archive ? nullptr : &runs.back();
    if (last && member.offset - (last->offset + last->size) <= kLongestGap) {
      last->size = member.offset + member.size - last->offset;
    } else {
      runs.push_back(member);
    }
  }
  for (const Member& run : runs) {
    const Archive& archive = archives.at(run.archive - first_archive);
    archive.pages ? archive.pages->read_ahead(run.offset, run.size, pins)
                  : announce_part(archive.path, run.offset, std::min(run.size, kLongestAnnounced));
  }
}

void Links::follow(size_t start, Buffer& target, bool is_text) const {
  const auto value = [&] {
    return std::string_view(reinterpret_cast<const char*>(target.data()) + start, target.size() - start);
  };
  std::string link;
  if (value().starts_with(kInline)) {
    drop(target, start, 1);
  } else {
    link = value();
    target.truncate(start);
    read(link, target);
  }
  if (!is_text) return;
  if (!is_utf8(value())) throw DataError("it is not UTF-8 text" + (link.empty() ? "" : " (in " + file_of(link) + ")"));
  if (value().starts_with(kByteOrderMark)) drop(target, start, kByteOrderMark.size());
}

}  // namespace pyloader
