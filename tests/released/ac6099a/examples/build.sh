make -C classifier
cc -Iclassifier main.c classifier/libnnf_model.a -lm -o train && ./train
