"""Train an image classifier in mixed precision, alone or on the ranks that `amp launch` starts."""

from __future__ import annotations

import argparse
import math
import time
from pathlib import Path

import numpy as np
from config import Config, load_config
from data import Images
from pretrained import load_pretrained
from resnet import MODELS
from trainer import Trainer, learning_rate
from user_input import printable

import amp
import amp.distributed as dist


def _images(config: Config, name: str) -> Images:
    return Images(config[name], config["classes_num"], config["image_shape"])


def _training_images(config: Config) -> Images:
    images = _images(config, "TRAIN")
    ranks = dist.get_world_size()
    parts = config["accumulate_steps"]
    if images.batch_size % (ranks * parts):
        raise ValueError(
            f"TRAIN.batch_size {images.batch_size} is split over {ranks} rank(s) and {parts} accumulation "
            f"step(s), so it must be a multiple of {ranks * parts}"
        )
    if len(images) < images.batch_size:
        raise ValueError(f"TRAIN has {len(images)} images, less than one batch; lower TRAIN.batch_size")
    if config["total_images"] not in (None, len(images)):
        print(f"total_images is {config['total_images']}, but the schedule follows the {len(images)} listed")
    return images


def _build(config: Config) -> Trainer:
    amp.manual_seed(config["seed"])
    model = MODELS[config["ARCHITECTURE"]["name"]](config["classes_num"])
    if config["pretrained_model"] and not config["checkpoints"]:
        print(load_pretrained(model, config["pretrained_model"]))
    trainer = Trainer(model, config)
    policy = trainer.policy
    dtype = "fp16" if policy.dtype == np.float16 else "bf16"
    precision = "fp32" if policy.level == "O0" else f"{dtype} {policy.level}"
    emulated = "" if policy.level == "O0" or policy.device == "cpu" else f", emulating {policy.device}"
    print(
        f"{config['ARCHITECTURE']['name']}: {sum(each.size for each in model.parameters()):,} parameters, "
        f"{precision}, {dist.get_world_size()} CPU rank(s){emulated}"
    )
    return trainer


def _validate(trainer: Trainer, images: Images, topk: int, label: str) -> float:
    loss, top1, top = trainer.validate(images, topk)
    print(f"{label} loss {loss:.4f} top1 {top1:.4f} top{topk} {top:.4f} on {len(images)} images")
    return top1


def _train_epoch(trainer: Trainer, images: Images, config: Config, epoch: int) -> None:
    steps = len(images) // images.batch_size
    losses = []
    shown = 0
    start = time.perf_counter()
    for step, batch in enumerate(images.shuffled(epoch, dist.get_rank(), dist.get_world_size()), 1):
        rate = learning_rate(config["LEARNING_RATE"], (epoch - 1) * steps + step - 1, steps, config["epochs"])
        losses.append(dist.all_reduce(trainer.step(batch, rate), "avg"))
        if not math.isfinite(losses[-1]) and not trainer.scaler.is_enabled():
            raise ValueError(
                f"the loss is {losses[-1]} in epoch {epoch}, step {step}; lower the learning rate"
            )
        if step % config["print_interval"] == 0 or step == steps:
            print(
                f"epoch {epoch} step {step}/{steps} loss {np.mean(losses[shown:]):.4f} lr {rate:.3g} "
                f"scale {trainer.scaler.get_scale():g} skipped {trainer.scaler.skipped_steps}"
            )
            shown = step
    speed = steps * images.batch_size / (time.perf_counter() - start)
    print(f"epoch {epoch} train loss {np.mean(losses):.4f} at {speed:.1f} images/s")


def train(config: Config) -> None:
    images = _training_images(config)
    held_out = _images(config, "VALID") if config["validate"] else None
    trainer = _build(config)
    done = 0
    best = -1.0
    if config["checkpoints"]:
        saved = amp.load(config["checkpoints"], into=trainer.state)
        done, best = saved["epoch"], saved["best_top1"]
        print(f"resumed after epoch {done} of {config['epochs']}")
    if config["memory_budget"] is not None:
        print(trainer.fit_memory(next(images.shuffled(0, 0, dist.get_world_size())), config["memory_budget"]))
    folder = Path(config["model_save_dir"], config["ARCHITECTURE"]["name"])
    writes = dist.get_rank() == 0
    if writes:
        folder.mkdir(parents=True, exist_ok=True)

    for epoch in range(done + 1, config["epochs"] + 1):
        last = epoch == config["epochs"]
        _train_epoch(trainer, images, config, epoch)
        trainer.average_statistics()
        if held_out is not None and (last or epoch % config["valid_interval"] == 0):
            top1 = _validate(trainer, held_out, config["topk"], f"epoch {epoch} valid")
            if top1 > best and writes:
                amp.save(trainer.model, folder / "best.safetensors")
            best = max(best, top1)
        if writes and (last or epoch % config["save_interval"] == 0):
            amp.save({**trainer.state, "epoch": epoch, "best_top1": best}, folder / "last.safetensors")
            print(f"saved {folder / 'last.safetensors'}")


def evaluate(config: Config) -> None:
    if not (weights := config["checkpoints"] or config["pretrained_model"]):
        raise ValueError("mode valid needs weights; name them with -o pretrained_model=FILE")
    images = _images(config, "VALID")
    _validate(
        _build({**config, "pretrained_model": weights, "checkpoints": None}), images, config["topk"], "valid"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--config", required=True, help="a YAML file, such as those in configs/")
    parser.add_argument(
        "-o", "--override", action="append", default=[], metavar="KEY=VALUE", help="repeatable"
    )
    options = parser.parse_args()
    try:
        config = load_config(options.config, options.override)
        dist.init_parallel_env()
        (train if config["mode"] == "train" else evaluate)(config)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        parser.exit(2, f"error: {printable(error)}\n")


if __name__ == "__main__":
    main()
