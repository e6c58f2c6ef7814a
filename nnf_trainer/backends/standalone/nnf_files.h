// Writes a file so that it appears whole or not at all, and takes the place of the old one in every way.
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__unix__) || defined(__APPLE__)
#include <sys/stat.h>
#include <unistd.h>
#define NNF_POSIX
#endif

namespace nnf_files {

constexpr size_t LONGEST_PATH = 4096;

// How much of a path names its folder, with the last slash.
inline int folder_length(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? (int)(slash + 1 - path) : 0;
}

// Says whether the two parts fit. `start` may be `path` itself.
inline bool join(char *path, const char *start, int length, const char *rest) {
  if (length + strlen(rest) >= LONGEST_PATH) return false;
  memmove(path, start, length);
  strcpy(path + length, rest);
  return true;
}

#ifdef NNF_POSIX

// A link may point to a file that is not there yet.
inline bool follow_links(char *path) {
  char link[LONGEST_PATH];
  for (int depth = 0; depth < 40; ++depth) {
    const ssize_t length = readlink(path, link, sizeof link - 1);
    if (length < 0) return true;
    link[length] = 0;
    if (!join(path, path, link[0] == '/' ? 0 : folder_length(path), link)) return false;
  }
  return false;
}

// A pipe or a device has no contents to lose, and must stay what it is.
inline bool is_special(const char *path) {
  struct stat status;
  return stat(path, &status) == 0 && !S_ISREG(status.st_mode);
}

// Gives `file` the permissions of the one at `path`, with its group and owner as far as this user may.
inline bool copy_permissions(FILE *file, const char *path) {
  struct stat old;
  if (stat(path, &old) != 0) return true;
  [[maybe_unused]] const bool has_owner =
      fchown(fileno(file), (uid_t)-1, old.st_gid) == 0 && fchown(fileno(file), old.st_uid, (gid_t)-1) == 0;
  return access(path, W_OK) == 0 && fchmod(fileno(file), old.st_mode & 07777) == 0;
}

inline bool reach_disk(FILE *file) { return fflush(file) == 0 && fsync(fileno(file)) == 0; }

#else

inline bool follow_links(char *) { return true; }
inline bool is_special(const char *) { return false; }
inline bool copy_permissions(FILE *, const char *) { return true; }
inline bool reach_disk(FILE *file) { return fflush(file) == 0; }

#endif

// Opens a file beside `target` that nobody else has, and puts its name in `path`.
inline FILE *create_beside(const char *target, char *path) {
  for (int attempt = 0; attempt < 10000; ++attempt) {
    char name[32];
    snprintf(name, sizeof name, ".nnf_trainer.%d", attempt);
    if (!join(path, target, folder_length(target), name)) return nullptr;
    FILE *file = fopen(path, "wbx");
    if (file || errno != EEXIST) return file;
  }
  return nullptr;
}

// `fill(file)` writes the contents, and says whether it could.
template <class Fill>
bool replace(const char *path, Fill fill) {
  if (is_special(path)) {
    FILE *file = fopen(path, "wb");
    const bool written = file && fill(file);
    return file && fclose(file) == 0 && written;
  }
  char target[LONGEST_PATH], partial[LONGEST_PATH];
  FILE *file = join(target, "", 0, path) && follow_links(target) ? create_beside(target, partial) : nullptr;
  if (!file) return false;
  const bool written = copy_permissions(file, target) && fill(file) && reach_disk(file);
  if (fclose(file) == 0 && written && rename(partial, target) == 0) return true;
  remove(partial);
  return false;
}

}  // namespace nnf_files
