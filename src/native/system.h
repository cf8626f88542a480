// What differs between operating systems. bindings/fusefield/base/system.py does the same for
// Python.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#endif

namespace fusefield::os {

#ifdef _WIN32

inline std::wstring widened(const std::string& utf8) {
  std::wstring wide(utf8.size(), L'\0');
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, utf8.data(), int(utf8.size()), wide.data(),
                                  int(wide.size())));
  return wide;
}

// A bare name is not looked for in the working directory.
inline void* open_library(const std::string& name) {
  return LoadLibraryExW(widened(name).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

inline std::string why_not_opened(const std::string& name) {
  const DWORD code = GetLastError();
  return name + ": Windows error " + std::to_string(code);
}

inline void* loaded_library(const std::string& name) {
  return GetModuleHandleW(widened(name).c_str());
}

inline void* symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

// Here `symbol` does not search a library's dependencies.
inline void* openmp_runtime_of(void*) {
  void* intels = loaded_library("libiomp5md.dll");
  return intels ? intels : loaded_library("libomp.dll");
}

// MinGW's getenv reads a copy of the environment, which Python's changes do not reach.
inline std::optional<std::string> environment_variable(const char* name) {
  std::string value(GetEnvironmentVariableA(name, nullptr, 0), '\0');
  if (value.empty()) return std::nullopt;
  value.resize(GetEnvironmentVariableA(name, value.data(), DWORD(value.size())));
  return value;
}

// Takes the place of MinGW's, which rounds twice. Only processors without FMA get here.
extern "C" __attribute__((used)) inline float fmaf(float a, float b, float c) {
  using Function = float(float, float, float);
  static const auto exact =
      reinterpret_cast<Function*>(symbol(open_library("ucrtbase.dll"), "fmaf"));
  return exact(a, b, c);
}

inline int call_in_forked_children(void (*)()) { return 0; }  // there are none

#else

inline void* open_library(const std::string& name) {
  return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
}

inline std::string why_not_opened(const std::string&) { return dlerror(); }

inline void* loaded_library(const std::string& name) {
  return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
}

inline void* symbol(void* library, const char* name) { return dlsym(library, name); }

inline void* openmp_runtime_of(void* library) { return library; }

inline std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? std::optional<std::string>(value) : std::nullopt;
}

inline int call_in_forked_children(void (*function)()) {
  return pthread_atfork(nullptr, nullptr, function);
}

#endif

// Leaves `function` null if the library lacks it.
template <typename Function>
bool find(void* library, const char* name, Function*& function) {
  return (function = reinterpret_cast<Function*>(symbol(library, name)));
}

}  // namespace fusefield::os
