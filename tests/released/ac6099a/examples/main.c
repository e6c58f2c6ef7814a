#include <stdio.h>
#include "nnf_model.h"

int main(void) {
  float inputs[8][4] = {{1, 2, 3, 4}}, loss;
  int64_t labels[8] = {2};
  nnf_model *model;
  if (nnf_create("classifier/weights.safetensors", &model) != NNF_OK) return 1;
  for (int step = 0; step < 100; step++)
    if (nnf_step(model, inputs[0], labels, &loss) != NNF_OK) return 1;
  printf("loss %f\n", loss);
  nnf_status status = nnf_save(model, "trained.safetensors");
  nnf_destroy(model);
  return status;
}
