/* A training step, compiled by nnf_trainer. Link with libnnf_model.a and libm.
 *
 * All state belongs to an nnf_model. Different models may be used on different threads at once.
 * A call that fails leaves the model as it was. Tensors are dense and row-major.
 */
#ifndef NNF_MODEL_H
#define NNF_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nnf_model nnf_model;

typedef enum nnf_status {
  NNF_OK = 0,
  NNF_BAD_ARGUMENT,   /* a null pointer, or a learning rate that is negative or not finite */
  NNF_BAD_BATCH,      /* a label or an index is out of range, or another check of the model failed */
  NNF_UNKNOWN_TENSOR, /* no tensor has that name */
  NNF_WRONG_SIZE,     /* the tensor has another number of bytes */
  NNF_BAD_FILE,       /* not safetensors, or a tensor is missing or has another type or shape */
  NNF_IO_ERROR,       /* a file cannot be read or written */
  NNF_OUT_OF_MEMORY
} nnf_status;

/* Makes a model from weights.safetensors, or from a file that nnf_save wrote. On failure *model is NULL. */
nnf_status nnf_create(const char *path, nnf_model **model);
void nnf_destroy(nnf_model *model);

@FUNCTIONS@

/* Sets the rate of every parameter group. */
nnf_status nnf_set_learning_rate(nnf_model *model, double rate);

/* Tensors have their state_dict names. The optimizer's begin with "optimizer.". */
nnf_status nnf_tensor_bytes(const nnf_model *model, const char *name, size_t *bytes);
nnf_status nnf_read_tensor(const nnf_model *model, const char *name, void *data, size_t bytes);
nnf_status nnf_write_tensor(nnf_model *model, const char *name, const void *data, size_t bytes);

/* Writes every tensor as safetensors. An old file at `path` stays until the new one is whole. */
nnf_status nnf_save(const nnf_model *model, const char *path);
/* The file must have the model's state_dict. Whatever else it lacks, such as optimizer state, is kept. */
nnf_status nnf_load(nnf_model *model, const char *path);

/* What the last NNF_BAD_BATCH was about, or "". */
const char *nnf_batch_error(const nnf_model *model);

#ifdef __cplusplus
}
#endif
#endif
