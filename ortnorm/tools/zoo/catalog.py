"""The built-in models of the zoo, and the fusions expected of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ortnorm.errors import OrtnormError

type InputSize = tuple[int, ...]
"""The batch size followed by the spatial dims: an input shape without its channel axis."""

INT8_SUFFIX = "-int8"
"""A quantized model has the name of its float32 source, and this suffix."""


@dataclass(frozen=True)
class ZooModel:
    name: str
    group: Literal["published", "pytorch", "transformers", "tensorflow", "quantized"]
    """The name of the module in `builders` that builds the model."""
    weights: Literal["pretrained", "seeded", "constant"]
    min_fusion_counts: Mapping[str, int] = field(default_factory=dict)
    """The minimum number of fusions of each kind that the optimizer must report."""
    input_size: InputSize = ()
    """The default input size. It is empty if the model cannot be built for other sizes."""
    dim_multiple: int = 1
    """Every spatial dim of the input must be a multiple of this value."""
    is_dynamic: bool = True
    """Whether the exported model has symbolic batch and spatial dims."""

    @property
    def has_channels_last(self) -> bool:
        return self.group == "tensorflow" or self.name == "hifigan"


MODELS = (
    ZooModel("kokoro", "published", "pretrained", {"instance norm": 65}),
    ZooModel("piper", "published", "pretrained", {"layer norm": 36}),
    ZooModel("minilm", "published", "pretrained", {"layer norm": 13, "attention": 6}),
    ZooModel("magika", "published", "pretrained", {"layer norm": 2}),
    ZooModel("light-densenet121", "published", "constant", {"batch norm": 121}),
    ZooModel("ocr-detector", "published", "pretrained", {"convolution": 70}),
    ZooModel("ocr-classifier", "published", "pretrained", {"batch norm": 35}),
    ZooModel("ocr-recognizer", "published", "pretrained", {"layer norm": 5}),
    ZooModel("vae-decoder", "pytorch", "pretrained", {"group norm": 30}, (1, 32, 32)),
    ZooModel("resnet50", "pytorch", "pretrained", {"convolution": 10}, (1, 224, 224)),
    ZooModel("style", "pytorch", "seeded", {"instance norm": 15}, (1, 224, 224)),
    ZooModel("cyclegan", "pytorch", "seeded", {"instance norm": 23}, (1, 256, 256)),
    ZooModel("segresnet", "pytorch", "seeded", {"group norm": 25}, (1, 64, 64, 64), dim_multiple=8),
    ZooModel("unet3d", "pytorch", "seeded", {"instance norm": 17}, (1, 96, 96, 96), dim_multiple=16, is_dynamic=False),
    ZooModel("densenet121", "pytorch", "seeded", {"batch norm": 45}, (1, 224, 224)),
    ZooModel("nnunet", "pytorch", "seeded", {"instance norm": 18}, (1, 12, 96, 96), dim_multiple=16, is_dynamic=False),
    ZooModel("real-esrgan", "pytorch", "seeded", {"convolution": 90}, (1, 64, 64)),
    ZooModel("sd-unet", "pytorch", "seeded", {"group norm": 24}, (1, 48, 48), dim_multiple=2, is_dynamic=False),
    ZooModel("yolo", "pytorch", "seeded", {"convolution": 40}, (1, 640, 640), dim_multiple=32, is_dynamic=False),
    ZooModel(
        "efficientnet-b0", "pytorch", "seeded", {"convolution": 60}, (1, 224, 224), dim_multiple=32, is_dynamic=False
    ),
    ZooModel("mobilenet-v1", "pytorch", "seeded", {"convolution": 27}, (1, 224, 224)),
    ZooModel("mobilenet-v2", "pytorch", "seeded", {"convolution": 52}, (1, 224, 224)),
    ZooModel("deeplabv3", "pytorch", "seeded", {"convolution": 52}, (1, 513, 513)),
    ZooModel("hifigan", "pytorch", "seeded", {"convolution": 77}, (1, 96)),
    ZooModel("reranker", "transformers", "pretrained", {"attention": 6, "dead rows": 42}),
    ZooModel(
        "dinov2-small",
        "transformers",
        "pretrained",
        {"attention": 12},
        (1, 448, 448),
        dim_multiple=14,
        is_dynamic=False,
    ),
    ZooModel("whisper-encoder", "transformers", "pretrained", {"attention": 4, "linear": 24}),
    ZooModel("whisper-decoder", "transformers", "pretrained", {"attention": 12, "linear": 49}),
    ZooModel("style-tf", "tensorflow", "seeded", {"instance norm": 15}, (1, 256, 256), is_dynamic=False),
    ZooModel(
        "pix2pix",
        "tensorflow",
        "seeded",
        {"batch-statistics norm": 11},
        (1, 256, 256),
        dim_multiple=128,
        is_dynamic=False,
    ),
    ZooModel("keras-unet", "tensorflow", "seeded", {"group norm": 14}, (1, 128, 128), dim_multiple=8),
    ZooModel("keras-densenet121", "tensorflow", "seeded", {"scale and shift": 62}, (1, 224, 224)),
    ZooModel("kokoro-int8", "published", "pretrained", {"convolution": 87, "instance norm": 65}),
    ZooModel("minilm-int8", "published", "pretrained", {"layer norm": 13, "attention": 6}),
    ZooModel("hifigan-int8", "quantized", "seeded", {"convolution": 74}),
    ZooModel("resnet50-int8", "quantized", "pretrained", {"convolution": 53}),
    ZooModel("whisper-encoder-int8", "quantized", "pretrained", {"attention": 4, "convolution": 2}),
)


def select_models(names: Iterable[str] = ()) -> list[ZooModel]:
    """Return the models whose name or group is in `names`, or all models if `names` is empty."""
    requested_names = set(names)
    valid_names = dict.fromkeys([*(model.group for model in MODELS), *(model.name for model in MODELS)])
    if unknown_names := requested_names - valid_names.keys():
        raise OrtnormError(
            f"no built-in model or group is named {min(unknown_names)}; choose from {', '.join(valid_names)}"
        )
    return [model for model in MODELS if not requested_names or requested_names & {model.name, model.group}]
