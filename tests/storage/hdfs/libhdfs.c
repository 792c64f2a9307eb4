/* A stand-in for libhdfs over the local disk. It keeps the real one's results and error numbers:
 * deleting a missing file, or renaming onto one that exists, gives EIO, and opening to write truncates. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
  int kind;
  char *name;
  time_t modified;
  int64_t size;
  short replication;
  int64_t block_size;
  char *owner, *group;
  short permissions;
  time_t accessed;
} Info;

#define FD(file) ((int)(intptr_t)(file))
#define NOTHING(name) int name() { return 0; }

static int handle;

static int fail(int number) { errno = number; return -1; }

static const char *local(const char *path) {
  return strncmp(path, "hdfs://", 7) ? path : strchr(path + 7, '/');
}

static void make_parents(const char *path) {
  char *copy = strdup(path);
  for (char *at = strchr(copy + 1, '/'); at; at = strchr(at + 1, '/')) {
    *at = 0;
    mkdir(copy, 0777);
    *at = '/';
  }
  free(copy);
}

static int describe(const char *path, Info *info) {
  struct stat facts;
  if (stat(path, &facts)) return -1;
  int is_folder = S_ISDIR(facts.st_mode);
  *info = (Info){is_folder ? 'D' : 'F', NULL, facts.st_mtime, is_folder ? 0 : facts.st_size, 1, 1 << 27, "a", "a", 0644, 0};
  return asprintf(&info->name, "hdfs://localhost:1%s", path) < 0;
}

void *hdfsNewBuilder() { return &handle; }
void *hdfsBuilderConnect() { return &handle; }
NOTHING(hdfsBuilderSetNameNode) NOTHING(hdfsBuilderSetNameNodePort) NOTHING(hdfsBuilderSetUserName)
NOTHING(hdfsBuilderSetKerbTicketCachePath) NOTHING(hdfsBuilderSetForceNewInstance) NOTHING(hdfsBuilderConfSetStr)
NOTHING(hdfsConfGetStr) NOTHING(hdfsDisconnect) NOTHING(hdfsGetCapacity) NOTHING(hdfsGetUsed) NOTHING(hdfsChown)
NOTHING(hdfsChmod) NOTHING(hdfsFlush) NOTHING(hdfsHFlush) NOTHING(hdfsHSync) NOTHING(hdfsFreeFileInfo)

int hdfsExists(void *fs, const char *path) { return access(local(path), F_OK); }
int hdfsDelete(void *fs, const char *path, int recursive) { return remove(local(path)) ? fail(EIO) : 0; }

int hdfsRename(void *fs, const char *from, const char *to) {
  return !access(local(to), F_OK) || rename(local(from), local(to)) ? fail(EIO) : 0;
}

int hdfsCreateDirectory(void *fs, const char *path) {
  make_parents(local(path));
  return mkdir(local(path), 0777) && errno != EEXIST ? -1 : 0;
}

Info *hdfsGetPathInfo(void *fs, const char *path) {
  Info *info = malloc(sizeof(Info));
  return describe(local(path), info) ? NULL : info;
}

Info *hdfsListDirectory(void *fs, const char *path, int *count) {
  struct dirent **names;
  int found = scandir(local(path), &names, NULL, alphasort);
  *count = 0;
  if (found < 0) return NULL;
  Info *infos = calloc(found, sizeof(Info));
  for (int index = 0; index < found; index++) {
    char *name = names[index]->d_name, *whole;
    if (strcmp(name, ".") && strcmp(name, "..") && asprintf(&whole, "%s/%s", local(path), name) > 0)
      *count += !describe(whole, infos + *count);
  }
  errno = 0;
  return *count ? infos : NULL;
}

void *hdfsOpenFile(void *fs, const char *path, int flags) {
  if (flags & O_WRONLY) {
    make_parents(local(path));
    flags |= O_CREAT | (flags & O_APPEND ? 0 : O_TRUNC);
  }
  int descriptor = open(local(path), flags, 0666);
  return descriptor < 0 ? NULL : (void *)(intptr_t)descriptor;
}

int hdfsCloseFile(void *fs, void *file) { return close(FD(file)); }
int hdfsRead(void *fs, void *file, void *into, int size) { return read(FD(file), into, size); }
int hdfsPread(void *fs, void *file, int64_t at, void *into, int size) { return pread(FD(file), into, size, at); }
int hdfsWrite(void *fs, void *file, void *from, int size) { return write(FD(file), from, size); }
int hdfsSeek(void *fs, void *file, int64_t at) { return lseek(FD(file), at, SEEK_SET) < 0 ? -1 : 0; }
int64_t hdfsTell(void *fs, void *file) { return lseek(FD(file), 0, SEEK_CUR); }
char *hdfsGetWorkingDirectory(void *fs, char *into, size_t size) { return strncpy(into, "hdfs://localhost:1/", size); }
