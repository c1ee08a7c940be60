"""A head for SmolVLM that is trained on image prompts, beside one that is trained on text for as long.

The images are drawn here: shapes, bar charts and signs. The questions are model-written. The heads are measured on
other images and other questions. `--data.prompts` names the text head's prompts, and other flags override the recipe.
A rerun keeps the heads in `--output`.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

import specdec
from benchmarks.defaults import on_processor_time
from specdec.support.hardware import keep_freed_memory
from specdec.train.recipe_io import parse_overrides

RECIPE = "smolvlm-256m/eagle3"
COLOURS = ("red", "blue", "green", "orange", "purple", "black", "pink", "brown", "gray", "yellow")
WORDS = ("Sales", "North", "Coffee", "Open", "Tickets", "River", "Garden", "Music", "Winter", "Books", "Exit", "Market")
TRAINING = (
    *("Describe this image in detail.", "What is shown here? Answer in a few sentences.", "Write a long caption."),
    *("Explain this picture to someone who cannot see it.", "Describe the colours and the layout in detail."),
    *("Give a detailed analysis of this image.", "Summarise this image in a paragraph.", "Describe every element."),
    *("What could this image be used for? Explain why.", "Can you describe this image?"),
    *("Write a short story about this picture.", "List what you see, and explain each item."),
)
UNSEEN = ("Tell me all about this picture.", "Provide a thorough description of the scene.", "Discuss this figure.")


def draw(seed: int) -> Image.Image:
    luck = random.Random(seed)
    image = Image.new("RGB", luck.choice([(512, 384), (384, 512), (512, 512)]), luck.choice(["white", "lightblue"]))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(28)
    for index, (colour, word) in enumerate(zip(luck.sample(COLOURS, 4), luck.sample(WORDS, 4), strict=True)):
        if seed % 3 == 0:
            centre = luck.randrange(70, 310), luck.randrange(70, 310), luck.randrange(30, 70)
            pen.regular_polygon(centre, luck.choice([3, 4, 6, 64]), fill=colour)
        elif seed % 3 == 1:
            left, height = 15 + 92 * index, luck.randrange(2, 30)
            pen.rectangle((left, 340 - 10 * height, left + 70, 340), fill=colour)
            pen.text((left, 305 - 10 * height), str(height), "black", font)
            pen.text((left, 345), word[:5], "black", font)
        else:
            pen.text((30, 30 + 85 * index), f"{word} {luck.randrange(100)}", colour, ImageFont.load_default(52))
    return image


def write_prompts(path: Path, seeds: range, questions: tuple[str, ...]) -> Path:
    """All questions about one image come together, so that it is encoded and read once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        draw(seed).save(path.with_name(f"{seed}.png"))
    rows = [{"image": f"{seed}.png", "prompt": question} for seed in seeds for question in questions]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("checkpoints/images"))
    parser.add_argument("--images", type=int, default=40, help="to train on")
    parser.add_argument("--unseen", type=int, default=9, help="images to measure on")
    arguments, overrides = parser.parse_known_args(argv)
    keep_freed_memory()
    output, count = arguments.output, arguments.images
    seen = write_prompts(output / "prompts" / "seen.jsonl", range(count), TRAINING)
    unseen = write_prompts(output / "prompts" / "unseen.jsonl", range(count, count + arguments.unseen), UNSEEN)
    keys = {"data.limit": count * len(TRAINING)} | parse_overrides(overrides)
    for name, prompts in (("image", seen), ("text", keys.pop("data.prompts", "self"))):
        for stage in ("sample", "fit"):
            with on_processor_time():
                specdec.run_recipe(RECIPE, keys | {"output": output / name, "data.prompts": prompts}, stage)
    heads = [output / name / "head" for name in ("image", "text")]
    counted = specdec.evaluate(drafter=heads, prompts=unseen, max_new_tokens=96, acceptance_only=True)
    for each in (each for each in counted.acceptance if each.draft_tokens == 4):
        print(f"{each.drafter}: accept length {each.accept_length:.2f} {each.accept_length_interval}")
    timed = write_prompts(output / "prompts" / "timed.jsonl", range(count, count + arguments.unseen), UNSEEN[:1])
    for result in specdec.evaluate(drafter=heads[0], prompts=timed, max_new_tokens=96).results:
        print(f"Decoding {result.speedup:.2f}x {result.speedup_interval}")
        print(f"With the tower and the prefill {result.end_to_end_speedup:.2f}x {result.end_to_end_interval}")


if __name__ == "__main__":
    main()
