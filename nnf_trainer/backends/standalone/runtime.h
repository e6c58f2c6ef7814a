// The functions that are the same for every model. The generated model.cpp defines the tables first.
// Nothing here needs the C++ library, so a C program links with libm alone.
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "nnf_files.h"
#include "nnf_model.h"
#include "safetensors.h"

namespace {

using nnf_safetensors::File;
using nnf_json::Text;

constexpr size_t ALIGNMENT = 64;

const Tensor *find_tensor(const char *name) {
  const size_t bytes = strlen(name);
  for (const Tensor *tensor = TENSORS; tensor->name; ++tensor) {
    if (tensor->name_bytes == bytes && !memcmp(tensor->name, name, bytes)) return tensor;
  }
  return nullptr;
}

// Where in a model's memory a tensor is, if it has exactly `bytes`.
nnf_status locate(const nnf_model *model, const char *name, const void *data, size_t bytes, size_t *offset) {
  if (!model || !name || !data) return NNF_BAD_ARGUMENT;
  const Tensor *tensor = find_tensor(name);
  if (!tensor) return NNF_UNKNOWN_TENSOR;
  *offset = tensor->offset;
  return tensor->bytes == bytes ? NNF_OK : NNF_WRONG_SIZE;
}

// Reads to the end, which works for a pipe too. The caller frees `*bytes`, even after a failure.
nnf_status read_all(FILE *file, char **bytes, size_t *size) {
  for (size_t capacity = 1 << 16; !feof(file); capacity *= 2) {
    char *larger = (char *)realloc(*bytes, capacity);
    if (!larger) return NNF_OUT_OF_MEMORY;
    *bytes = larger;
    *size += fread(larger + *size, 1, capacity - *size, file);
    if (ferror(file)) return NNF_IO_ERROR;
  }
  return NNF_OK;
}

Text entry_of(const Tensor &tensor, const File &file) {
  const Text own = file.entry(tensor.key), entry = own.found() ? own : file.entry(tensor.alias);
  // A tensor of this name has another key, but some writers store it in the metadata's place.
  const bool may_be_the_metadata = !entry.found() && !strcmp(tensor.key, "\"__metadata__.\"");
  return may_be_the_metadata && File::is_tensor(file.metadata()) ? file.metadata() : entry;
}

// Copies the file's tensors to `memory`. With no memory, only says whether they fit.
bool copy_tensors(const File &file, char *memory, bool needs_all) {
  for (const Tensor *tensor = TENSORS; tensor->name; ++tensor) {
    const Text entry = entry_of(*tensor, file);
    if (!entry.found() && tensor->optional && !needs_all) continue;
    const char *data = file.data_of(entry, tensor->dtype, tensor->shape, tensor->bytes);
    if (!data) return false;
    if (memory) memcpy(memory + tensor->offset, data, tensor->bytes);
  }
  return true;
}

nnf_status load_bytes(char *memory, const char *bytes, size_t size, bool needs_all) {
  File file;
  const File::Outcome outcome = file.open(bytes, size);
  if (outcome == File::OUT_OF_MEMORY) return NNF_OUT_OF_MEMORY;
  if (outcome == File::MALFORMED || !copy_tensors(file, nullptr, needs_all)) return NNF_BAD_FILE;
  copy_tensors(file, memory, needs_all);
  return NNF_OK;
}

nnf_status load(char *memory, const char *path, bool needs_all) {
  FILE *file = fopen(path, "rb");
  if (!file) return NNF_IO_ERROR;
  char *bytes = nullptr;
  size_t size = 0;
  nnf_status status = read_all(file, &bytes, &size);
  fclose(file);
  if (status == NNF_OK) status = load_bytes(memory, bytes, size, needs_all);
  free(bytes);
  return status;
}

bool write_tensors(const char *memory, FILE *file) {
  const uint64_t length = sizeof FILE_HEADER - 1;
  fwrite(&length, sizeof length, 1, file);
  fwrite(FILE_HEADER, 1, length, file);
  for (const Tensor *tensor = TENSORS; tensor->name; ++tensor)
    fwrite(memory + tensor->offset, 1, tensor->bytes, file);
  return !ferror(file);
}

}  // namespace

struct nnf_model {
  char *memory;  // the tensors, then what a call works in
  const char *batch_error;
};

nnf_status nnf_create(const char *path, nnf_model **result) {
  if (result) *result = nullptr;
  if (!path || !result) return NNF_BAD_ARGUMENT;
  nnf_model *model = (nnf_model *)malloc(sizeof(nnf_model));
  if (!model) return NNF_OUT_OF_MEMORY;
  *model = {(char *)aligned_alloc(ALIGNMENT, MEMORY_BYTES), ""};
  const nnf_status status = model->memory ? load(model->memory, path, true) : NNF_OUT_OF_MEMORY;
  if (status == NNF_OK) *result = model;
  else nnf_destroy(model);
  return status;
}

void nnf_destroy(nnf_model *model) {
  if (model) free(model->memory);
  free(model);
}

nnf_status nnf_set_learning_rate(nnf_model *model, double rate) {
  if (!model || !isfinite(rate) || rate < 0) return NNF_BAD_ARGUMENT;
  for (const char *const *name = LEARNING_RATES; *name; ++name)
    nnf_write_tensor(model, *name, &rate, sizeof rate);
  return NNF_OK;
}

nnf_status nnf_tensor_bytes(const nnf_model *model, const char *name, size_t *bytes) {
  if (!model || !name || !bytes) return NNF_BAD_ARGUMENT;
  const Tensor *tensor = find_tensor(name);
  if (tensor) *bytes = tensor->bytes;
  return tensor ? NNF_OK : NNF_UNKNOWN_TENSOR;
}

nnf_status nnf_read_tensor(const nnf_model *model, const char *name, void *data, size_t bytes) {
  size_t offset;
  const nnf_status status = locate(model, name, data, bytes, &offset);
  if (status == NNF_OK) memcpy(data, model->memory + offset, bytes);
  return status;
}

nnf_status nnf_write_tensor(nnf_model *model, const char *name, const void *data, size_t bytes) {
  size_t offset;
  const nnf_status status = locate(model, name, data, bytes, &offset);
  if (status == NNF_OK) memcpy(model->memory + offset, data, bytes);
  return status;
}

nnf_status nnf_save(const nnf_model *model, const char *path) {
  if (!model || !path) return NNF_BAD_ARGUMENT;
  const bool saved = nnf_files::replace(path, [&](FILE *file) { return write_tensors(model->memory, file); });
  return saved ? NNF_OK : NNF_IO_ERROR;
}

nnf_status nnf_load(nnf_model *model, const char *path) {
  return model && path ? load(model->memory, path, false) : NNF_BAD_ARGUMENT;
}

const char *nnf_batch_error(const nnf_model *model) { return model ? model->batch_error : ""; }
