"""A vision-language target's own processor, for images alone: the text that stands for one, and its pixels."""

import inspect
import json
import sys
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from specdec.errors import SpecdecError, first_line
from specdec.support.images import Image
from specdec.target.info import TargetInfo, explaining_load_errors

REMEMBERED_TEXTS = 4096


def _processor_class(info: TargetInfo) -> Any:
    if info.whole_config.model_type != "mistral3" or find_spec("torchvision"):
        return PROCESSOR_MAPPING[type(info.whole_config)]
    # Pixtral's needs torchvision only to import one function, which the module for Pillow has too.
    module = "transformers.models.pixtral.{}_pixtral"
    sys.modules.setdefault(module.format("image_processing"), import_module(module.format("image_processing_pil")))
    return import_module(module.format("processing")).PixtralProcessor


class ImageProcessor:
    """`options` are the stock processor's keywords, such as `do_image_splitting`, as JSON text."""

    def __init__(self, info: TargetInfo) -> None:
        self.info, self.token = info, getattr(info.whole_config, "image_token_id", None)
        self._texts: dict[tuple[str, str], tuple[str, int]] = {}

    @cached_property
    def stock(self) -> Any:
        """Built without its parts for video and sound, which would need torchvision."""
        name, place = self.info.location
        with explaining_load_errors(self.info.name):
            whole = _processor_class(self.info)
            fields, _ = whole.get_processor_dict(name, **place)
            parts = {
                "image_processor": AutoImageProcessor.from_pretrained(name, **place, backend="pil"),
                "tokenizer": AutoTokenizer.from_pretrained(name, **place, trust_remote_code=False),
            }
        own = {key: fields[key] for key in inspect.signature(whole).parameters if key in fields}
        lenient = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
        return lenient(**own | dict.fromkeys(whole.get_attributes()) | parts)

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return str(self.stock.image_token)

    def options_among(self, options: Mapping[str, Any]) -> dict[str, Any]:
        known = self.stock.image_processor.valid_kwargs.__annotations__
        return {name: options[name] for name in sorted(options) if name in known and name != "return_tensors"}

    def inputs(self, image: Image, options: str, text: str | None = None) -> dict[str, Any]:
        """What the stock model takes for a prompt of this image alone, or for a `text` with its placeholder."""
        texts, pictures = [text or self.placeholder], [[image.decoded()]]
        try:
            keywords = {"add_special_tokens": False, "return_tensors": "pt", **json.loads(options)}
            return dict(self.stock(text=texts, images=pictures, **keywords))
        except (ValueError, TypeError, ArithmeticError) as error:
            raise SpecdecError(
                f"The processor of {self.info.name} refuses an image: {first_line(error)}. Change its size or options."
            ) from error

    def expansion(self, image: Image, options: str) -> tuple[str, int]:
        """The text that takes the placeholder's place, and how many image tokens are in it."""
        if (known := self._texts.get(key := (image.digest, options))) is None:
            if len(self._texts) >= REMEMBERED_TEXTS:
                self._texts.clear()
            ids = self.inputs(image, options)["input_ids"][0].tolist()
            text = self.stock.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            known = self._texts[key] = text, ids.count(self.token)
        return known
