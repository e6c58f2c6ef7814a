// Finds tensors in a safetensors file: an 8-byte length, a JSON header of that length, then the data.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

namespace safetensors {

struct Text {
  const char *begin, *end;

  bool found() const { return begin != nullptr; }
  size_t size() const { return size_t(end - begin); }
  bool is(const char *other) const { return size() == strlen(other) && !memcmp(begin, other, size()); }
};

inline const char *skip_spaces(const char *at, const char *end) {
  while (at < end && (*at == ' ' || *at == '\t' || *at == '\n' || *at == '\r')) ++at;
  return at;
}

// The string, array or object that starts at `at`, with its quotes or brackets. A header has no other values.
inline Text value_at(const char *at, const char *end) {
  const char *begin = skip_spaces(at, end);
  size_t depth = 0;
  bool quoted = false, escaped = false;
  for (at = begin; at < end; ++at) {
    if (quoted) {
      quoted = escaped || *at != '"';
      escaped = !escaped && *at == '\\';
    } else if (*at == '"') {
      quoted = true;
    } else if (*at == '{' || *at == '[') {
      ++depth;
    } else if (depth == 0) {
      break;
    } else if (*at == '}' || *at == ']') {
      --depth;
    }
    if (!quoted && depth == 0) return {begin, at + 1};
  }
  return {};
}

// The value of a JSON object's member. `key` is JSON too: it has its quotes.
inline Text member(Text object, const char *key) {
  const char *at = object.begin, *end = object.end;
  for (char separator = '{'; (at = skip_spaces(at, end)) < end && *at == separator; separator = ',') {
    Text name = value_at(at + 1, end);
    if (!name.found() || (at = skip_spaces(name.end, end)) == end || *at != ':') break;
    Text value = value_at(at + 1, end);
    if (!value.found() || name.is(key)) return value;
    at = value.end;
  }
  return {};
}

// Reads an array of exactly `count` whole numbers.
inline bool read_numbers(Text array, uint64_t *numbers, size_t count) {
  if (!array.found() || *array.begin != '[') return false;
  const char *at = skip_spaces(array.begin + 1, array.end);
  for (size_t i = 0; i < count; ++i) {
    if (i && (at == array.end || *at++ != ',')) return false;
    const char *first = at = skip_spaces(at, array.end);
    for (numbers[i] = 0; at < array.end && *at >= '0' && *at <= '9'; ++at)
      numbers[i] = numbers[i] * 10 + uint64_t(*at - '0');
    if (at == first || at - first > 18) return false;
    at = skip_spaces(at, array.end);
  }
  return at + 1 == array.end;
}

// Whether two pieces of JSON that hold no strings are equal but for spaces.
inline bool same_numbers(Text text, const char *compact) {
  for (const char *at = text.begin; (at = skip_spaces(at, text.end)) < text.end; ++at)
    if (!*compact || *at != *compact++) return false;
  return !*compact;
}

struct File {
  Text header, data;

  bool open(const char *bytes, size_t size) {
    uint64_t length;
    if (size < sizeof length) return false;
    memcpy(&length, bytes, sizeof length);
    if (length > size - sizeof length) return false;
    data = {bytes + sizeof length + length, bytes + size};
    header = value_at(bytes + sizeof length, data.begin);
    return header.found();
  }

  // The data of the header's `entry`, if it has this type, shape and size. `dtype` and `shape` are JSON.
  const char *data_of(Text entry, const char *dtype, const char *shape, size_t bytes) const {
    uint64_t range[2];
    if (!member(entry, "\"dtype\"").is(dtype) || !same_numbers(member(entry, "\"shape\""), shape))
      return nullptr;
    if (!read_numbers(member(entry, "\"data_offsets\""), range, 2)) return nullptr;
    return range[0] + bytes == range[1] && range[1] <= data.size() ? data.begin + range[0] : nullptr;
  }
};

}  // namespace safetensors
