"""Images on their way to the server, and back from a session as a vision model's inputs."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .errors import TokenwireError

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

_TYPE_IDS = ("token_type_ids", "mm_token_type_ids")
_LOGPROBS = ("logprobs", "tempered_logprobs", "raw_logprobs", "sampling_logprobs")
_PER_POSITION = ("token_ids", "loss_mask", "sampling_mask", *_LOGPROBS)


Images = Sequence[Sequence["Image | bytes | str"] | None]
"""For each prompt its images, as Pillow's, as files' bytes or as URLs."""


def image_data(images: Images | None) -> list[list[str]] | None:
    """The request field of that name."""
    return None if images is None else [[_encoded(image) for image in row or []] for row in images]


def _encoded(image: "Image | bytes | str") -> str:
    if isinstance(image, str):
        return image
    if not isinstance(image, bytes):
        # The pixels as a processor takes them.
        file = io.BytesIO()
        image.convert("RGB").save(file, "PNG", compress_level=1, transparency=None)
        image = file.getvalue()
    return base64.b64encode(image).decode()


@dataclass(frozen=True)
class PlacedImage:
    """An image whose tokens are `input_ids[row, start:end]`. Rows that have the same image share its bytes."""

    id: str
    start: int
    end: int
    data: bytes = field(repr=False)

    def open(self) -> "Image":
        """The pixels that the policy saw. It needs Pillow."""
        from PIL import Image, ImageOps

        return ImageOps.exif_transpose(Image.open(io.BytesIO(self.data))).convert("RGB")


def placed_images(sessions: list[dict[str, Any]]) -> list[list[PlacedImage]]:
    """The images of each trajectory of these exports."""
    urls = {image["id"]: image["url"] for session in sessions for image in session.get("images", [])}
    files = {name: base64.b64decode(url.partition(",")[2]) for name, url in urls.items()}
    return [
        [PlacedImage(image["id"], image["start"], image["end"], files[image["id"]]) for image in row.get("images", [])]
        for session in sessions
        for row in session["trajectories"]
    ]


def before_stray_token(row: dict[str, Any]) -> dict[str, Any]:
    """A trajectory up to any image token that the policy sampled, for which a model would expect an image."""
    end = row.get("stray_image_token")
    if end is None:
        return row
    cut = {name: values[:end] for name, values in row.items() if name in _PER_POSITION}
    if "top_logprobs" in row:
        cut["top_logprobs"] = {name: values[:end] for name, values in row["top_logprobs"].items()}
    return row | cut


def image_inputs(
    processor: Any, input_ids: "torch.Tensor", images: Sequence[Sequence[PlacedImage]]
) -> "dict[str, torch.Tensor]":
    """What `processor` gives a model besides `input_ids` and `attention_mask`."""
    rows = [index for index, row in enumerate(images) if row]
    if not rows:
        return {}
    placeholder = getattr(processor, "boi_token", None) or processor.image_token
    made = processor(
        text=[placeholder * len(images[row]) for row in rows],
        images=[[image.open() for image in images[row]] for row in rows],
        padding=True,
        return_tensors="pt",
    )
    tokenizer = processor.tokenizer
    filler = tokenizer.convert_tokens_to_ids(getattr(tokenizer, "image_token", None) or placeholder)
    is_image = input_ids == filler
    for wanted, found in zip((made["input_ids"] == filler).sum(1), is_image[rows].sum(1), strict=True):
        if wanted != found:
            raise TokenwireError(
                f"The processor gives a row's images {wanted} tokens, but they had {found} in the rollout. "
                "Load it from the served model's folder, with no other size."
            )
    inputs = {name: value for name, value in made.items() if name not in ("input_ids", "attention_mask")}
    return inputs | {name: is_image.long() for name in _TYPE_IDS if name in inputs}
