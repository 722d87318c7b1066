// What C99 lacks: shared libraries, a counter for all threads, and a message for each.
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>

#ifdef _WIN32
#include <windows.h>
#define DRIVER_FILE "nvcuda.dll"
#define DRIVER_CALL __stdcall
#define OPEN_DRIVER() ((void*)LoadLibraryExA(DRIVER_FILE, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32))
#define FIND_SYMBOL(library, name) ((void*)(uintptr_t)GetProcAddress((HMODULE)(library), name))
#define COUNT_UP(counter) ((uint64_t)InterlockedIncrement64((volatile LONG64*)(counter)))
#else
#include <dlfcn.h>
#define DRIVER_FILE "libcuda.so.1"
#define DRIVER_CALL
#define OPEN_DRIVER() dlopen(DRIVER_FILE, RTLD_NOW)
#define FIND_SYMBOL(library, name) dlsym(library, name)
#define COUNT_UP(counter) __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED)
#endif

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL __thread
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define RETURN_IF_FAILED(call)                  \
  do {                                          \
    const haloconv_status failure = (call);     \
    if (failure != HALOCONV_OK) return failure; \
  } while (0)

static THREAD_LOCAL char message[1024];

// No part of the interface, though the ggml adapter shares it.
haloconv_status haloconv_private_fail(haloconv_status status, const char* format, ...);
haloconv_status haloconv_private_fail(haloconv_status status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  for (char* letter = message; *letter; letter++)
    if ((unsigned char)*letter < ' ' || *letter == 127) *letter = '?';  // a path's control characters
  return status;
}
#define FAIL haloconv_private_fail

const char* haloconv_message(void) { return message; }
