#include "mapped_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <system_error>

#ifdef _WIN32
#include <windows.h>

#include <filesystem>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace gq {

#ifdef _WIN32
MappedFile map_file(const std::string& path) {
  const auto check = [&](bool has_succeeded) {
    if (has_succeeded) return;
    throw std::system_error(GetLastError(), std::system_category(), "cannot read " + path);
  };
  // The file stays open, which keeps others from writing to it. The last flag lets a folder open.
  const HANDLE opened =
      CreateFileW(std::filesystem::u8path(path).c_str(), GENERIC_READ, FILE_SHARE_READ, nullptr,
                  OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  check(opened != INVALID_HANDLE_VALUE);
  const std::shared_ptr<void> file(opened, CloseHandle);
  if (GetFileType(opened) != FILE_TYPE_DISK) return {};
  BY_HANDLE_FILE_INFORMATION status;
  check(GetFileInformationByHandle(opened, &status));
  const size_t size = size_t{status.nFileSizeHigh} << 32 | status.nFileSizeLow;
  if (status.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY || !size) return {};

  const HANDLE section = CreateFileMappingW(opened, nullptr, PAGE_WRITECOPY, 0, 0, nullptr);
  check(section);
  const std::shared_ptr<void> closing(section, CloseHandle);
  char* const start = static_cast<char*>(MapViewOfFile(section, FILE_MAP_COPY, 0, 0, 0));
  check(start);
  return {{start, [file](char* memory) { UnmapViewOfFile(memory); }}, size};
}
#else
MappedFile map_file(const std::string& path) {
  const auto check = [&](bool has_succeeded) {
    if (has_succeeded) return;
    throw std::system_error(errno, std::generic_category(), "cannot read " + path);
  };
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  check(descriptor >= 0);
  const std::shared_ptr<int> closing(&descriptor, [](int* own) { close(*own); });
  struct stat status;
  check(fstat(descriptor, &status) == 0);
  const size_t size = status.st_size;
  if (!S_ISREG(status.st_mode) || !size) return {};

  // A damaged program may write to a weight, which must cause no fault.
  void* const start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  check(start != MAP_FAILED);
#ifdef MADV_HUGEPAGE
  // Where the file system allows it, what is read from disk then lies in huge pages.
  madvise(start, size, MADV_HUGEPAGE);
#endif
  return {{static_cast<char*>(start), [size](char* memory) { munmap(memory, size); }}, size};
}
#endif

}  // namespace gq
