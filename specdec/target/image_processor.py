"""Run a vision-language target's Hugging Face processor, for an image's tokens and pixels."""

import inspect
import json
import sys
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from transformers import AutoTokenizer

from specdec.errors import SpecdecError, first_line
from specdec.support.images import Image
from specdec.target.info import TargetInfo
from specdec.target.load_errors import explaining_load_errors

MAX_CACHED_EXPANSIONS = 4096


def _processor_class(info: TargetInfo) -> Any:
    """Return the target's Hugging Face processor class, even for Pixtral without torchvision."""
    from transformers import PROCESSOR_MAPPING  # Slow to import.

    if not info.whole_family.uses_pixtral_processor or find_spec("torchvision"):
        return PROCESSOR_MAPPING[type(info.whole_config)]
    # Pixtral's needs torchvision only to import one function, which the Pillow module has too.
    package = "transformers.models.pixtral"
    pillow_module = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", pillow_module)
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


class ImageProcessor:
    """A target's Hugging Face processor, loaded on first use and applied to one image at a time.

    Methods that take `options` as a string expect the processor's keyword arguments, such as
    `do_image_splitting`, as JSON text.
    """

    def __init__(self, info: TargetInfo) -> None:
        self.info = info
        self.token = getattr(info.whole_config, "image_token_id", None)
        """The id of the token that stands for a part of an image."""
        self._expansions: dict[tuple[str, str], tuple[str, int]] = {}

    @cached_property
    def hf_processor(self) -> Any:
        """The Hugging Face processor, without the video and audio parts that need torchvision."""
        from transformers.models.auto.image_processing_auto import AutoImageProcessor  # Slow.

        name, location_kwargs = self.info.location
        with explaining_load_errors(self.info.name):
            processor_class = _processor_class(self.info)
            saved_fields, _ = processor_class.get_processor_dict(name, **location_kwargs)
            image_processor = AutoImageProcessor.from_pretrained(
                name, **location_kwargs, backend="pil"
            )
            tokenizer = AutoTokenizer.from_pretrained(
                name, **location_kwargs, trust_remote_code=False
            )
        parameters = inspect.signature(processor_class).parameters
        kwargs = {key: saved_fields[key] for key in parameters if key in saved_fields}
        kwargs |= dict.fromkeys(processor_class.get_attributes())
        kwargs |= {"image_processor": image_processor, "tokenizer": tokenizer}
        # This subclass accepts None for the parts that were left out.
        overrides = {"check_argument_for_proper_class": lambda *_: None}
        lenient_class = type(processor_class.__name__, (processor_class,), overrides)
        return lenient_class(**kwargs)

    @property
    def placeholder(self) -> str:
        """The text that the chat template writes for an image."""
        return str(self.hf_processor.image_token)

    def select_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `options` that the image processor accepts, sorted by name."""
        accepted = self.hf_processor.image_processor.valid_kwargs.__annotations__
        return {
            name: options[name]
            for name in sorted(options)
            if name in accepted and name != "return_tensors"
        }

    def inputs(self, image: Image, options: str, text: str | None = None) -> dict[str, Any]:
        """Return the Hugging Face model's inputs for a prompt with one image.

        The prompt is `text`, which contains the placeholder, or else the placeholder alone.
        """
        texts = [text or self.placeholder]
        images = [[image.decoded()]]
        try:
            kwargs = {"add_special_tokens": False, "return_tensors": "pt", **json.loads(options)}
            return dict(self.hf_processor(text=texts, images=images, **kwargs))
        except (ValueError, TypeError, ArithmeticError) as error:
            raise SpecdecError(
                f"The processor of {self.info.name} refuses an image: {first_line(error)}. "
                "Change its size or options."
            ) from error

    def expansion(self, image: Image, options: str) -> tuple[str, int]:
        """Return the text that replaces an image's placeholder, and its number of image tokens."""
        key = (image.digest, options)
        expansion = self._expansions.get(key)
        if expansion is None:
            if len(self._expansions) >= MAX_CACHED_EXPANSIONS:
                self._expansions.clear()
            token_ids = self.inputs(image, options)["input_ids"][0].tolist()
            text = self.hf_processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
            expansion = (text, token_ids.count(self.token))
            self._expansions[key] = expansion
        return expansion
