# The keys of PaddleClas's Kunlun recipe, with data and an image size that a CPU gets through in minutes.
# Run prepare_fashion_mnist.py first. ../README.md says how to move to Flowers-102.
mode: train
ARCHITECTURE:
  name: ResNet50_vd
pretrained_model:  # from scratch; or a safetensors file or hub model with the weights of timm's resnet50d
model_save_dir: output
classes_num: 102  # as Flowers-102 needs; Fashion-MNIST uses the first 10
total_images: 1020
image_shape: [3, 64, 64]
epochs: 2
topk: 5
validate: true
valid_interval: 1
save_interval: 1
use_gpu: false
use_xpu: true
memory_budget:  # such as 300MB: recompute activations to stay within it

AMP:
  use_amp: true
  level: O1
  scale_loss: 128
  use_dynamic_loss_scaling: true

LEARNING_RATE:
  function: Cosine
  params:
    lr: 0.00375

OPTIMIZER:
  function: Momentum
  params:
    momentum: 0.9
  regularizer:
    function: L2
    factor: 1e-6

TRAIN:
  batch_size: 20  # over all ranks
  num_workers: 1
  shuffle_seed: 0
  data_dir: dataset/fashion_mnist
  file_list: dataset/fashion_mnist/train_list.txt
  max_images: 1020
  transforms:
    - DecodeImage: {to_rgb: true}
    - RandCropImage: {size: 64, scale: [0.7, 1.0]}
    - RandFlipImage: {flip_code: 1}
    - NormalizeImage: &imagenet
        scale: 1/255
        mean: [0.485, 0.456, 0.406]
        std: [0.229, 0.224, 0.225]
    - ToCHWImage:

VALID:
  batch_size: 20
  num_workers: 1
  data_dir: dataset/fashion_mnist
  file_list: dataset/fashion_mnist/val_list.txt
  max_images: 500
  transforms:
    - DecodeImage: {to_rgb: true}
    - ResizeImage: {resize_short: 68}
    - CropImage: {size: 64}
    - NormalizeImage: *imagenet
    - ToCHWImage:
