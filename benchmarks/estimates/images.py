"""Published times of image models: timm's tables, NVIDIA's examples and Lambda's benchmark."""

import collections
import csv
import statistics
from typing import NamedTuple

import timm
import torch
from timm.utils import reparameterize_model

from benchmarks.estimates.runs import Run, lot, markdown_rows
from pytest_flops import Device, count, spec


class Table(NamedTuple):
    """One of timm's tables, with the settings of its benchmark.py that the figures show."""

    title: str
    file: str
    device: str
    per_family: int
    mode: str = "infer"  # The other modes are "compiled" and "train".
    has_fast_norm: bool = True

    @property
    def layout(self):
        return "nhwc" if "nhwc" in self.file else "nchw"


_MOST_CALLS_TO_COMPILE = 425
TRAINING = "train-amp-nchw-pt112-cu113-rtx3090"
TABLES = (
    Table("eager inference", "infer-amp-nchw-pt291-cu128-4090", "rtx4090", 3),
    Table("eager inference", "infer-amp-nchw-pt291-cu130-5090", "rtx5090", 3, "infer", False),
    Table("eager inference", "infer-amp-nchw-pt240-cu124-rtx3090", "rtx3090", 3),
    Table("channels-last inference", "infer-amp-nhwc-pt240-cu124-rtx4090", "rtx4090", 2),
    Table("channels-last inference", "infer-amp-nhwc-pt240-cu124-rtx3090", "rtx3090", 2),
    Table("training", TRAINING, "rtx3090", 3, "train", False),
    Table("channels-last training", TRAINING.replace("nchw", "nhwc"), "rtx3090", 1, "train", False),
    Table("compiled inference", "infer-amp-nchw-pt291-cu128-4090-dynamo", "rtx4090", 1, "compiled"),
    Table("compiled inference", "infer-amp-nchw-pt291-cu130-5090-dynamo", "rtx5090", 1, "compiled"),
)


def family_of(name):
    """A family is the models that timm defines in one file."""
    return timm.models.model_entrypoint(name).__module__.rpartition(".")[2]


def rows_of(location, file):
    """Return a table's rows by model. Of a model's image sizes, the smallest is taken."""
    with (location / f"pytorch-image-models/results/benchmark-{file}.csv").open() as lines:
        rows = [
            {key.removeprefix("infer_").removeprefix("train_"): cell for key, cell in row.items()}
            for row in csv.DictReader(lines)
        ]
    rows.sort(key=lambda row: -int(row["img_size"]))
    return {
        row["model"]: row for row in rows if "." not in row["model"] and timm.is_model(row["model"])
    }


def sample(rows, per_family):
    """Draw the first few models of each family by lot, without timm's toy models for tests."""
    families = collections.defaultdict(list)
    for name in sorted(rows, key=lot):
        if not name.startswith("test_"):
            families[family_of(name)].append(name)
    return [name for names in families.values() for name in names[:per_family]]


class _NoInitialisers(torch.overrides.TorchFunctionMode):
    """Weights on the meta device have no values, but filling them takes longer than the count."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        tensor = args[0] if args else (kwargs or {}).get("tensor")
        fills = ("uniform_", "normal_", "erfinv_", "mul_", "add_", "div_", "clamp_")
        if getattr(func, "__name__", "").endswith(fills) and getattr(tensor, "is_meta", False):
            return tensor
        return func(*args, **kwargs or {})


def image_model(name, size, batch, mode, layout, has_fast_norm=False, precision="amp"):
    """Count one step as timm's benchmark.py runs it."""
    timm.layers.set_fused_attn(mode != "train")  # The training tables are older than that kernel.
    with torch.device("meta"), _NoInitialisers():
        model = timm.create_model(name)
        if mode != "train":
            model = reparameterize_model(model.eval(), inplace=True)
    norms = [module for module in model.modules() if "_fast_norm" in vars(module)]
    for norm in norms:
        norm._fast_norm = has_fast_norm
    if has_fast_norm and mode == "infer" and not norms:
        return None  # The setting changes nothing, so the count without it serves.
    if layout == "nhwc":
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, nesterov=True, foreach=False)
    forward = torch.compile(model) if mode == "compiled" else model

    def step(model, images, labels):
        images = images.permute(0, 3, 1, 2) if layout == "nhwc" else images
        with torch.autocast("cuda", torch.float16, enabled=precision == "amp"):
            if mode != "train":
                with torch.no_grad():
                    return forward(images)
            logits = model(images)
            logits = logits[0] if isinstance(logits, tuple) else logits
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        return optimizer.step()

    shape = (batch, size, size, 3) if layout == "nhwc" else (batch, 3, size, size)
    is_training = mode == "train"
    counter = count.using(device="rtx4090", method=step, step=is_training, backward=is_training)
    torch.compiler.reset()
    return counter(model, spec(shape), spec(batch, dtype="int64"))


def has_same_size(step, row):
    """A model that timm has changed since the table was made has another number of parameters."""
    return abs(step.params / 1e6 - float(row["param_count"])) <= 0.01 + 0.005 * step.params / 1e6


def timm_runs(location, cache, modes):
    for table in (table for table in TABLES if table.mode in modes):
        rows = rows_of(location, table.file)
        # Each model is counted at its batch in one table, and scaled to those of the others.
        first = rows_of(location, TRAINING if table.mode == "train" else TABLES[0].file)
        for name in sample(first, table.per_family):
            row, size, batch = rows.get(name), first[name]["img_size"], first[name]["batch_size"]
            if row is None or row["img_size"] != size:
                continue
            setting = image_model, name, int(size), int(batch), table.mode, table.layout
            if table.mode == "compiled":
                # Following torch.compile is slow, so only the shorter models are taken.
                eager = cache.step(*setting[:4], "infer", "nchw", False)
                if eager is None or len(eager.calls) > _MOST_CALLS_TO_COMPILE:
                    continue
            step = cache.step(*setting, table.has_fast_norm)
            if step is None and table.mode == "infer":
                step = cache.step(*setting, False)
            if step and has_same_size(step, row):
                device = Device(table.device)
                yield Run(
                    f"{table.title}, {device.label}",
                    "timm's tables of image models",
                    family_of(name),
                    name,
                    device,
                    float(row["step_time"]) / 1e3,
                    [(step.calls, 1)],
                    scale=int(row["batch_size"]) / int(batch),
                )


def timm_inference(location, cache):
    return timm_runs(location, cache, ["infer"])


def timm_training(location, cache):
    return timm_runs(location, cache, ["train"])


def timm_compiled(location, cache):
    return timm_runs(location, cache, ["compiled"])


_DATA_CENTRE = "image models, data centre GPUs"
SMALL_BATCHES = "image models at batches of 1 to 8, A100"
# These are timm's names for NVIDIA's models, with the image size and the batches in TF32 and in
# mixed precision of NVIDIA's configs.yml. It runs mixed precision in the channels-last layout.
_NVIDIA = {
    "resnet50v1.5": ("resnet50", 224, 256, 256),
    "resnext101-32x4d": ("resnext101_32x4d", 224, 128, 128),
    "se-resnext101-32x4d": ("seresnext101_32x4d", 224, 128, 128),
    "efficientnet-b0": ("efficientnet_b0", 224, 256, 256),
    "efficientnet-b4": ("efficientnet_b4", 380, 64, 128),
}


def nvidia(location, cache):
    folder = location / "DeepLearningExamples/PyTorch/Classification/ConvNets"

    def section(text, start):
        return text.partition(start)[2].partition("\n##### ")[0]

    def run(table, model, batch, mode, precision, rate):
        name, size = _NVIDIA[model][:2]
        layout = "nhwc" if precision == "amp" else "nchw"
        if step := cache.step(image_model, name, size, batch, mode, layout, False, precision):
            source, title = (
                "NVIDIA's examples of image models",
                f"{name} {mode} {precision} {batch}",
            )
            seconds, parts = batch / float(rate.split()[0]), [(step.calls, 1)]
            yield Run(table, source, family_of(name), title, Device("a100"), seconds, parts)

    for model, (_, _, *batches) in _NVIDIA.items():
        is_named = model.startswith("efficientnet")  # That page has a column for the model.
        text = (folder / ("efficientnet" if is_named else model) / "README.md").read_text()
        heading = f"##### Training performance: NVIDIA {'' if is_named else 'DGX '}A100"
        rows = markdown_rows(section(text, heading))
        row = next(row for row in rows if row[: 1 + is_named] == [model, "1"][not is_named :])
        for precision, batch, rate in zip(
            ("tf32", "amp"), batches, row[1 + is_named :], strict=False
        ):
            yield from run(_DATA_CENTRE, model, batch, "train", precision, rate)
        tables = section(text, "##### Inference performance: NVIDIA A100") if is_named else ""
        for precision, table in zip(("tf32", "amp"), tables.split("######")[1:], strict=False):
            for row in markdown_rows(table):
                if row[0] == model and row[1] in ("1", "8", "128"):
                    title = _DATA_CENTRE if row[1] == "128" else SMALL_BATCHES
                    yield from run(title, model, int(row[1]), "infer", precision, row[2])


# Lambda's rows for one GPU of each kind have these words in their names.
_LAMBDA = {"a100": "A100 80GB SXM4", "h100": "1xH100_80GB_SXM5", "h200": "1xH200", "b200": "1xB200"}


def lambda_labs(location, cache):
    for precision, suffix, batch in (("amp", "fp16", 1280), ("tf32", "fp32", 640)):
        rows = []
        for version in ("", "v2-"):
            file = f"deeplearning-benchmark/pytorch/pytorch-train-throughput-{version}{suffix}.csv"
            with (location / file).open() as lines:
                rows += csv.DictReader(lines)
        step = cache.step(image_model, "resnet50", 224, batch, "train", "nchw", False, precision)
        for device, words in _LAMBDA.items() if step else ():
            names = [(next(iter(row.values())), float(row["resnet50"])) for row in rows]
            rates = [rate for name, rate in names if words in name and "x " not in name and rate]
            source, title = "Lambda's times of ResNet-50", f"resnet50 {precision} {device}"
            seconds, parts = batch / statistics.median(rates), [(step.calls, 1)]
            yield Run(_DATA_CENTRE, source, "resnet", title, Device(device), seconds, parts)
