"""SmolVLM learns made-up names for drawn shapes, which it can tell apart only by looking.

python examples/shapes.py [FOLDER]
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from swift import SftArguments, sft_main

NAMES = {3: "dax", 4: "wug", 60: "blick"}  # By the number of corners.


def draw(path: Path, count: int, rng: random.Random) -> Path:
    with path.open("w") as file:
        for index in range(count):
            corners, name = list(NAMES.items())[index % len(NAMES)]
            image = Image.new("RGB", (256, 256), "white")
            circle = rng.randint(100, 156), rng.randint(100, 156), rng.randint(60, 95)
            ImageDraw.Draw(image).regular_polygon(circle, corners, fill=rng.choice(["red", "green", "blue", "black"]))
            image.save(path.with_name(picture := f"{path.stem}-{index}.png"))
            messages = [{"role": "user", "content": "<image>Which shape?"}, {"role": "assistant", "content": name}]
            file.write(json.dumps({"messages": messages, "images": [picture]}) + "\n")
    return path


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1] if sys.argv[1:] else "output/shapes"), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    sft_main(
        SftArguments(
            model="HuggingFaceTB/SmolVLM-256M-Instruct",
            dataset=draw(folder / "train.jsonl", 60, rng),
            val_dataset=draw(folder / "validation.jsonl", 9, rng),
            max_pixels=512 * 512,  # One tile. By default the processor makes 17.
            gradient_accumulation_steps=3,
            num_train_epochs=1,
            learning_rate=1e-3,
            output_dir=folder,
        )
    )
