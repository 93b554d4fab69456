// Labels one image with an exported SavedModel, through TensorFlow's C API alone.
//
//   cc label_photo.c -ltensorflow -o label_photo
//   ./label_photo serving/1 photo.jpg labels.pgm [serving/1/libagriseg_ops.so]
//
// The last argument is for a model exported with `--solver op`. labels.pgm gets each pixel's class index.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

static TF_Status* status;

static void exit_unless(int condition, const char* subject, const char* problem) {
  if (!condition) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
  }
}

static void check_status(const char* subject) {
  exit_unless(TF_GetCode(status) == TF_OK, subject, TF_Message(status));
}

// The C API identifies tensors by their operations' names, which the export lists for each signature.
static TF_Output find_tensor(TF_Graph* graph, const char* model, const char* signature, const char* tensor) {
  char path[4096], line_signature[64], line_tensor[64], operation[256];
  snprintf(path, sizeof path, "%s/assets.extra/tensors.txt", model);
  FILE* file = fopen(path, "r");
  exit_unless(file != NULL, path, "cannot be opened");
  TF_Output output = {NULL, 0};
  while (!output.oper &&
         fscanf(file, "%63s %63s %255[^:]:%d", line_signature, line_tensor, operation, &output.index) == 4) {
    if (strcmp(line_signature, signature) == 0 && strcmp(line_tensor, tensor) == 0) {
      output.oper = TF_GraphOperationByName(graph, operation);
    }
  }
  fclose(file);
  exit_unless(output.oper != NULL, tensor, "the model has no such tensor");
  return output;
}

// Returns a batch of one string, which holds the file's bytes.
static TF_Tensor* read_image(const char* path) {
  FILE* file = fopen(path, "rb");
  exit_unless(file && fseek(file, 0, SEEK_END) == 0, path, "cannot be opened");
  const long size = ftell(file);
  exit_unless(size > 0 && size < INT32_MAX, path, "is not an image");
  rewind(file);

  const int64_t batch = 1;
  TF_Tensor* image = TF_AllocateTensor(TF_STRING, &batch, 1, sizeof(TF_TString));
  TF_TString* bytes = TF_TensorData(image);
  TF_TString_Init(bytes);
  exit_unless(fread(TF_TString_ResizeUninitialized(bytes, size), size, 1, file) == 1, path, "cannot be read");
  fclose(file);
  return image;
}

static void write_labels(const char* path, const TF_Tensor* labels) {
  const int64_t height = TF_Dim(labels, 1), width = TF_Dim(labels, 2);
  const int32_t* classes = TF_TensorData(labels);
  FILE* file = fopen(path, "wb");
  exit_unless(file != NULL, path, "cannot be created");
  fprintf(file, "P5 %d %d 255\n", (int)width, (int)height);
  for (int64_t pixel = 0; pixel < height * width; ++pixel) fputc(classes[pixel], file);
  exit_unless(!ferror(file) && fclose(file) == 0, path, "cannot be written");
}

int main(int argc, char** argv) {
  exit_unless(argc == 4 || argc == 5, "usage", "label_photo MODEL IMAGE LABELS.pgm [OP_LIBRARY]");
  status = TF_NewStatus();
  if (argc == 5) {
    TF_DeleteLibraryHandle(TF_LoadLibrary(argv[4], status));  // The ops stay registered.
    check_status(argv[4]);
  }

  TF_Graph* graph = TF_NewGraph();
  TF_SessionOptions* options = TF_NewSessionOptions();
  const char* tag = "serve";
  TF_Session* session = TF_LoadSessionFromSavedModel(options, NULL, argv[1], &tag, 1, graph, NULL, status);
  check_status(argv[1]);
  const TF_Output input = find_tensor(graph, argv[1], "encoded", "image_bytes");
  const TF_Output output = find_tensor(graph, argv[1], "encoded", "labels");

  // A vehicle repeats this part for each frame.
  TF_Tensor* image = read_image(argv[2]);
  TF_Tensor* labels = NULL;
  TF_SessionRun(session, NULL, &input, &image, 1, &output, &labels, 1, NULL, 0, NULL, status);
  check_status(argv[2]);
  write_labels(argv[3], labels);
  TF_DeleteTensor(labels);
  TF_TString_Dealloc(TF_TensorData(image));
  TF_DeleteTensor(image);

  TF_DeleteSession(session, status);
  TF_DeleteSessionOptions(options);
  TF_DeleteGraph(graph);
  TF_DeleteStatus(status);
  return 0;
}
