#pragma once

#include <strings.h>

#include <algorithm>
#include <string>

namespace pyloader {

// A web address loses its query, which may be a signature, and any URL its user and password. False if it is no URL.
inline bool drop_credentials(std::string& url) {
  const size_t mark = url.find("://");
  if (mark == url.npos) return false;
  if (strncasecmp(url.c_str(), "http", 4) == 0) url.resize(std::min(url.size(), url.find('?', mark)));
  const size_t host = mark + 3, login_end = url.rfind('@', url.find('/', host));
  if (login_end != url.npos && login_end >= host) url.erase(host, login_end + 1 - host);
  return true;
}

}  // namespace pyloader
