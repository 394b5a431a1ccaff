# Fine-tunes ImageNet weights from the Hugging Face hub. Run prepare_fashion_mnist.py first.
ARCHITECTURE:
  name: ResNet18
pretrained_model: timm/resnet18.a1_in1k
model_save_dir: output
classes_num: 10
image_shape: [3, 64, 64]
epochs: 1
topk: 3

AMP:
  level: O1
  dtype: float16
  scale_loss: 1024

LEARNING_RATE:
  function: CosineWarmup
  params: {lr: 0.002, warmup_epoch: 0.1}

OPTIMIZER:
  function: AdamW
  regularizer: {function: L2, factor: 0.01}

TRAIN:
  batch_size: 64
  data_dir: dataset/fashion_mnist
  file_list: dataset/fashion_mnist/train_list.txt
  max_images: 6400
  transforms:
    - ResizeImage: {size: 64}
    - NormalizeImage:

VALID:
  batch_size: 200
  data_dir: dataset/fashion_mnist
  file_list: dataset/fashion_mnist/val_list.txt
  transforms:
    - ResizeImage: {size: 64}
    - NormalizeImage:
